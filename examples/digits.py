"""Classify scikit-learn's 8 × 8 handwritten digits."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from polymlp import Adam, Network

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X / 16, y, stratify=y, random_state=0)

net = Network.from_sizes([64, 100, 10], activation="relu", output="softmax", seed=0)
net.fit(X_train, y_train, loss="cross_entropy", optimizer=Adam(3e-3), epochs=50, batch_size=32)

accuracy = (net.predict(X_test).argmax(axis=1) == y_test).mean()
print(f"Test accuracy: {accuracy:.1%}")
