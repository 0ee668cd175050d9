"""Compare polymlp's weight initialization with He normal, on XOR and on Fashion-MNIST."""

import argparse
import sys
from pathlib import Path

import numpy as np

from polymlp import SGD, Adam, Network

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import fashion_mnist

XOR_EPOCH_COUNT = 20_000
XOR_TOLERANCE = 0.1


def make_network(initializer, sizes, activation, output, seed):
    network = Network.from_sizes(sizes, activation, output, seed=seed)
    if initializer == "He":
        rng = np.random.default_rng(seed)
        for layer in network.layers:
            layer.W = rng.normal(0, np.sqrt(2 / layer.n_in), layer.W.shape)
            layer.b = np.zeros(layer.n_out)
    return network


def is_xor_solved(initializer, seed):
    X = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    y = np.array([0, 1, 1, 0])
    network = make_network(initializer, [2, 2, 3, 2, 1], "leaky_relu", "sigmoid", seed)
    repeated_data = np.tile(X, (XOR_EPOCH_COUNT, 1)), np.tile(y, XOR_EPOCH_COUNT)
    network.fit(*repeated_data, "squared_error", SGD(0.01), epochs=1, batch_size=1, shuffle=False)
    return np.abs(network.predict(X)[:, 0] - y).max() < XOR_TOLERANCE


def measure_accuracy(network, optimizer, train_data, test_data):
    network.fit(*train_data, optimizer=optimizer, epochs=20, batch_size=200)
    X_test, y_test = test_data
    return np.mean(network.predict(X_test).argmax(axis=1) == y_test)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="contains the Fashion-MNIST files")
    directory = parser.parse_args().directory
    train_data = fashion_mnist.load_split(directory, "train")
    test_data = fashion_mnist.load_split(directory, "t10k")
    for initializer in ("polymlp", "He"):
        is_solved = [is_xor_solved(initializer, seed) for seed in range(1000)]
        counts = f"{sum(is_solved[:200])} of 200 seeds, and {sum(is_solved)} of 1,000"
        print(f"{initializer}: XOR solved for {counts}", flush=True)
        for sizes in ([784, 100, 10], [784, 256, 256, 256, 10]):
            for optimizer in (Adam(), SGD(0.02, momentum=0.9)):
                accuracies = []
                for seed in range(5):
                    network = make_network(initializer, sizes, "relu", "softmax", seed)
                    accuracies.append(measure_accuracy(network, optimizer, train_data, test_data))
                summary = f"{np.mean(accuracies):.2%} ± {100 * np.std(accuracies, ddof=1):.2f}"
                print(f"  {sizes} {type(optimizer).__name__}: {summary}", flush=True)


if __name__ == "__main__":
    main()
