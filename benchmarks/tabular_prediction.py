"""Time `TabularClassifier.predict_proba` against default CatBoost, on twenty mixed columns."""

import argparse
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
from catboost import CatBoostClassifier
from timing import (
    COMPARISON_COLUMNS,
    format_row_count,
    measure_interleaved,
    print_comparison,
    print_header,
)

from polymlp import TabularClassifier

TRAINING_ROW_COUNT = 5000
LEVEL_COUNTS = 3, 5, 8, 12, 50, 500


def make_table(row_count, seed):
    """Return 8 float columns, 2 with gaps; 4 integer, 2 boolean and 6 text columns; and labels."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame()
    for index in range(8):
        is_missing = rng.random(row_count) < (0.1 if index >= 6 else 0)
        X[f"float {index}"] = np.where(is_missing, np.nan, rng.normal(size=row_count))
    for mean in (1, 3, 10, 100):
        X[f"count {mean}"] = rng.poisson(mean, row_count)
    for index in range(2):
        X[f"flag {index}"] = rng.random(row_count) < 0.3
    signal = np.sin(2 * X["float 0"]) + X["float 1"] * X["float 2"] + X["flag 0"]
    for level_count in LEVEL_COUNTS:
        codes = rng.integers(0, level_count, row_count)
        X[f"text {level_count}"] = np.strings.add("level ", codes.astype(str))
        signal += np.sin(codes) / 2
    return X, signal + rng.normal(0, 0.5, row_count) > 0.5


def fit_models():
    X, y = make_table(TRAINING_ROW_COUNT, seed=0)
    text_names = [name for name in X if name.startswith("text")]
    catboost = CatBoostClassifier(cat_features=text_names, verbose=0, allow_writing_files=False)
    return TabularClassifier(random_state=0).fit(X, y), catboost.fit(X, y)


def compare_models(model, catboost, row_counts):
    """CatBoost always gets the pandas frame."""
    X, _ = make_table(max(row_counts), seed=1)
    print_header(COMPARISON_COLUMNS)
    for row_count in row_counts:
        frame = X[:row_count].copy()
        tables = {"pandas": frame}
        if row_count == 1:
            tables["polars"] = pl.from_pandas(frame)
            tables["dict"] = frame.to_dict("records")[0]
            tables["list of rows"] = frame.to_numpy().tolist()
        calls = [partial(model.predict_proba, table) for table in tables.values()]
        baseline = partial(catboost.predict_proba, frame)
        *all_seconds, baseline_seconds = measure_interleaved([*calls, baseline])
        for table_type, seconds in zip(tables, all_seconds):
            label = f"`predict_proba`, {table_type}, {format_row_count(row_count)}"
            print_comparison(label, "CatBoost", seconds, baseline_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 10, 1000, 100_000])
    row_counts = parser.parse_args().rows
    compare_models(*fit_models(), row_counts)


if __name__ == "__main__":
    main()
