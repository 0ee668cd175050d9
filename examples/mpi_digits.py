"""Data-parallel training: mpiexec -n 2 python examples/mpi_digits.py"""

from mpi4py import MPI
from sklearn.datasets import load_digits

from polymlp import Adam, Network

comm = MPI.COMM_WORLD
X, y = load_digits(return_X_y=True)
X = X / 16
X_train, y_train = X[:1500], y[:1500]
X_test, y_test = X[1500:], y[1500:]
shard = slice(comm.rank, None, comm.size)  # this rank's training rows

net = Network.from_sizes([64, 100, 10], "relu", "softmax", seed=0)
net.fit(X_train[shard], y_train[shard], optimizer=Adam(0.01), epochs=10, batch_size=100, comm=comm)

if comm.rank == 0:
    accuracy = (net.predict(X_test).argmax(axis=1) == y_test).mean()
    print(f"{comm.size} ranks, accuracy: {accuracy:.1%}")
