"""Compare the tabular estimators' error and fit time with CatBoost's, LightGBM's and RealMLP's.

All models use their defaults. Each fit runs in a new process, so polymlp's time includes
compilation. The import of a model's class is not timed.
"""

import argparse
import multiprocessing
import resource
import time
import warnings

import numpy as np
import pandas as pd
import tables
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from tabular_models import MODEL_FACTORIES
from timing import print_header, print_row

REFERENCE = "CatBoost"
INTERVAL_QUANTILES = 0.05, 0.95


def compute_error(model, X, y, classes):
    """Return 1 − AUC for two `classes`, the log loss for more, and the RMSE for None."""
    if classes is None:
        return root_mean_squared_error(y, model.predict(X))
    probabilities = model.predict_proba(X).astype(float)
    if len(classes) == 2:
        return 1 - roc_auc_score(y, probabilities[:, 1])
    return log_loss(y, probabilities / probabilities.sum(axis=1, keepdims=True), labels=classes)


def compute_coverage(model, X, y):
    """Return the fraction of `y` within the 90% intervals, or NaN if `model` has none."""
    if not hasattr(model, "predict_quantiles"):
        return np.nan
    low, high = model.predict_quantiles(X, INTERVAL_QUANTILES).T
    return np.mean((low <= y) & (y <= high))


def evaluate_model(table_name, model_name, seed):
    """Fit one model, and return its error, the seconds of `fit`, and its coverage."""
    warnings.simplefilter("ignore")
    X_train, y_train, X_test, y_test = tables.load_split(table_name)
    is_classification = tables.TABLES[table_name].is_classification
    if is_classification:  # As codes, every library orders the classes alike.
        classes, y_train = np.unique(y_train, return_inverse=True)
        y_test = np.searchsorted(classes, y_test)
    model, X_train, X_test = MODEL_FACTORIES[model_name](X_train, X_test, is_classification, seed)
    start = time.perf_counter()
    model.fit(X_train, y_train)
    seconds = time.perf_counter() - start
    error = compute_error(model, X_test, y_test, np.unique(y_train) if is_classification else None)
    return error, seconds, compute_coverage(model, X_test, y_test)


def format_ratios(error_ratios, seconds):
    return [f"{ratio:.3f} ({value:.1f} s)" for ratio, value in zip(error_ratios, seconds)]


def compare_models(table_names, model_names, seed):
    """Print each model's error relative to that of `REFERENCE`, and its time."""
    model_names = [REFERENCE, *(name for name in model_names if name != REFERENCE)]
    print_header(["table", f"{REFERENCE}'s error", *model_names[1:]])
    all_results = []
    for table_name in table_names:
        runs = [(table_name, model_name, seed) for model_name in model_names]
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            errors, seconds, coverages = np.transpose(pool.starmap(evaluate_model, runs, 1))
        reference_cell = f"{errors[0]:.4g} ({seconds[0]:.1f} s)"
        print_row([table_name, reference_cell, *format_ratios(errors / errors[0], seconds)[1:]])
        all_results.append([errors / errors[0], seconds, coverages])
    ratios, seconds, coverages = np.swapaxes(all_results, 0, 1)
    print_row(["geometric mean", *format_ratios(*np.exp(np.log([ratios, seconds]).mean(axis=1)))])
    print_row(["median", *format_ratios(*np.median([ratios, seconds], axis=1))])
    for model_name, values in zip(model_names, coverages.T):
        if len(values := values[np.isfinite(values)]):
            print(f"\n90% intervals of {model_name} cover {values.mean():.1%}: {values.round(3)}")


def benchmark_million_rows():
    """Fit 40 numerical columns, some with missing values, and 10 with 3 to 5,000 categories."""
    from polymlp import TabularClassifier

    rng = np.random.default_rng(0)
    row_count = 10**6
    X = pd.DataFrame()
    for index in range(40):
        missing_fraction = 0.02 if index % 5 == 0 else 0
        is_missing = rng.random(row_count) < missing_fraction
        X[f"x{index}"] = np.where(is_missing, np.nan, rng.normal(size=row_count))
    for level_count in (3, 4, 5, 8, 10, 12, 20, 50, 300, 5000):
        levels = np.array([f"v{index}" for index in range(level_count)])
        X[f"c{level_count}"] = levels[rng.integers(0, level_count, row_count)]
    signal = np.sin(3 * X.x1) + X.x2 * X.x3 + (X.c4 == "v1")
    y = signal + rng.normal(0, 0.3, row_count) > 0
    start = time.perf_counter()
    model = TabularClassifier(random_state=0).fit(X, y)
    seconds = time.perf_counter() - start
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    accuracy = model.score(X[:100_000], signal[:100_000] > 0)
    print(f"{seconds:.0f} s, {peak_gigabytes:.2f} GB; accuracy {accuracy:.3f} on noiseless labels")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["held-out", "tuning", "million"])
    parser.add_argument("--models", nargs="+", choices=MODEL_FACTORIES, default=MODEL_FACTORIES)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.part == "million":
        benchmark_million_rows()
    else:
        table_names = tables.HELD_OUT if args.part == "held-out" else tables.TUNING
        compare_models(table_names, args.models, args.seed)


if __name__ == "__main__":
    main()
