"""One perceptron learns AND, OR or NOT. XOR is not linearly separable, so it needs three."""

import numpy as np

from polymlp import Perceptron

X = [[0, 0], [0, 1], [1, 0], [1, 1]]
AND = Perceptron(2).fit(X, [0, 0, 0, 1])
OR = Perceptron(2).fit(X, [0, 1, 1, 1])
NAND = Perceptron(2).fit(X, [1, 1, 1, 0])
NOT = Perceptron(1).fit([0, 1], [1, 0])

print("AND", AND.predict(X))
print("OR ", OR.predict(X))
print("NOT", NOT.predict([0, 1]))
print("XOR", AND.predict(np.column_stack([OR.predict(X), NAND.predict(X)])))
