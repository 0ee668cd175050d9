"""Time L-BFGS against PyTorch's and scikit-learn's, from the same weights to the same loss.

The target is scikit-learn's training loss after `ITERATION_COUNT` iterations. Each library first
finds how many iterations it needs, and is then timed for that many, after compilation.
"""

import argparse
import warnings
from functools import partial

import numpy as np
import torch
from sklearn import datasets, neural_network
from sklearn.preprocessing import scale
from timing import measure_interleaved, print_header, print_row

from polymlp import LBFGS, Network, to_torch

ITERATION_COUNT = 50
MAX_ITERATION_COUNT = 4 * ITERATION_COUNT
PROBLEMS = {
    "iris": (partial(datasets.load_iris, return_X_y=True), [16]),
    "diabetes": (partial(datasets.load_diabetes, return_X_y=True), [32, 32]),
    "friedman": (partial(datasets.make_friedman1, 10_000, random_state=0), [64, 64]),
    "random classes": (
        partial(datasets.make_classification, 2000, 100, n_informative=9, n_classes=5, flip_y=0.3),
        [128],
    ),
}


def load_problem(name, dtype):
    """Return X, y and the initial network."""
    load, hidden_sizes = PROBLEMS[name]
    np.random.seed(0)
    X, y = load()
    is_classifier = y.dtype.kind == "i"
    y = y if is_classifier else scale(y).astype(dtype)[:, None]
    sizes = [X.shape[1], *hidden_sizes, y.max() + 1 if is_classifier else 1]
    output = "softmax" if is_classifier else None
    network = Network.from_sizes(sizes, "tanh", output, dtype=dtype, seed=0)
    return scale(X).astype(dtype), y, network


def fit_polymlp(X, y, network, iteration_count):
    optimizer = LBFGS(iterations_per_epoch=iteration_count, tolerance=0)
    return network.to(network.backend).fit(X, y, optimizer=optimizer, epochs=1).loss[-1]


def fit_pytorch(X, y, network, iteration_count):
    module, X, y = to_torch(network), torch.tensor(X), torch.tensor(y)
    compute_loss = torch.nn.functional.mse_loss
    if y.ndim == 1:
        module, compute_loss = module[:-1], torch.nn.functional.cross_entropy
    optimizer = torch.optim.LBFGS(
        module.parameters(), 1, iteration_count, 20 * iteration_count, 0, 0, 10, "strong_wolfe"
    )

    def compute_gradients():
        optimizer.zero_grad()
        loss = compute_loss(module(X), y)
        loss.backward()
        return loss

    optimizer.step(compute_gradients)
    return compute_loss(module(X), y).item()


def fit_sklearn(X, y, network, iteration_count):
    estimator_class = neural_network.MLPClassifier if y.ndim == 1 else neural_network.MLPRegressor
    layers = iter(network.layers)

    class Estimator(estimator_class):
        def _init_coef(self, fan_in, fan_out, dtype):
            layer = next(layers)
            return layer.W.T.copy(), layer.b[:, 0].copy()

    hidden_sizes = [layer.n_out for layer in network.layers[:-1]]
    settings = {"activation": "tanh", "solver": "lbfgs", "alpha": 0, "tol": 0}
    model = Estimator(hidden_layer_sizes=hidden_sizes, max_iter=iteration_count, **settings)
    return model.fit(X, y.ravel()).loss_ * y.ndim  # Its squared error is halved.


def find_iteration_count(fit, target_loss):
    """Return the fewest iterations that reach `target_loss`, by bisection."""
    lower, upper = 0, MAX_ITERATION_COUNT
    while upper - lower > 1:
        middle = (lower + upper) // 2
        lower, upper = (lower, middle) if fit(middle) <= target_loss else (middle, upper)
    return upper


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", choices=PROBLEMS)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print_header(["problem", "loss", "polymlp", "PyTorch", "scikit-learn", "speed-up"])
    for name in arguments.problems or PROBLEMS:
        problem = load_problem(name, arguments.dtype)
        fits = [partial(fit, *problem) for fit in (fit_polymlp, fit_pytorch, fit_sklearn)]
        target_loss = fits[-1](ITERATION_COUNT)
        counts = [find_iteration_count(fit, target_loss) for fit in fits]
        seconds = measure_interleaved([partial(fit, count) for fit, count in zip(fits, counts)])
        cells = [f"{1e3 * s:,.1f} ms ({count} iterations)" for s, count in zip(seconds, counts)]
        print_row([name, f"{target_loss:.3g}", *cells, f"{min(seconds[1:]) / seconds[0]:.2f}"])


if __name__ == "__main__":
    main()
