"""Time `MLPClassifier.predict_proba` against scikit-learn's."""

import argparse
import warnings
from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn import datasets, neural_network
from timing import (
    COMPARISON_COLUMNS,
    format_row_count,
    measure_interleaved,
    print_comparison,
    print_header,
)

import polymlp

ROW_COUNT = 100_000


def iter_cases():
    """Yield (name, X, y, hidden sizes). X has `ROW_COUNT` rows, and y labels its first rows."""
    digits, y = datasets.load_digits(return_X_y=True)
    X = np.resize(digits, (ROW_COUNT, 64))
    frame = pd.DataFrame(X).add_prefix("pixel ")
    yield "digits", X, y, (100,)
    yield "digits as lists", X.tolist(), y, (100,)
    yield "digits as uint8", X.astype(np.uint8), y, (100,)
    yield "digits as a frame", frame, y, (100,)
    yield (
        "digits as a mixed-dtype frame",
        frame.astype({"pixel 1": bool, "pixel 2": int}),
        y,
        (100,),
    )
    yield "digits as CSR", scipy.sparse.csr_array(X), y, (100,)

    rng = np.random.default_rng(0)
    for column_count, density, hidden_sizes in ((300, 0.07, (256, 64)), (50_000, 0.002, (100,))):
        shape = ROW_COUNT, column_count
        X = scipy.sparse.random_array(shape, density=density, format="csr", rng=rng)
        yield f"{column_count:,} columns, density {density:.1%}", X, y, hidden_sizes
    dense_columns = rng.normal(3, 1, (ROW_COUNT, 5)) * (rng.random((ROW_COUNT, 5)) < 0.8)
    sparse_columns = scipy.sparse.random_array((ROW_COUNT, 3000), density=0.003, rng=rng)
    X = scipy.sparse.hstack([dense_columns, sparse_columns], "csr")
    yield "5 dense and 3,000 sparse columns", X, y, (100,)


def benchmark_mlp_classifier(row_counts):
    for name, X, y, hidden_sizes in iter_cases():
        models = [
            library.MLPClassifier(hidden_sizes, max_iter=2).fit(X[: len(y)], y)
            for library in (polymlp, neural_network)
        ]
        for row_count in row_counts:
            calls = [partial(model.predict_proba, X[:row_count]) for model in models]
            label = f"`predict_proba`, {name}, {format_row_count(row_count)}"
            print_comparison(label, "scikit-learn", *measure_interleaved(calls))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 1000, ROW_COUNT])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print_header(COMPARISON_COLUMNS)
    benchmark_mlp_classifier(args.rows)


if __name__ == "__main__":
    main()
