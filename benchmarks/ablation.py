"""Measure how each change to the tabular ensemble affects its error, on the tuning tables."""

from dataclasses import replace

import numpy as np
import tables
from tabular import compute_error
from tabular_models import make_polymlp
from timing import print_header, print_row

from polymlp.ensemble import EnsembleConfig

KINDS = EnsembleConfig().kinds
CHANGES = {
    "another seed": {},
    "half as many members": {"members_per_kind": 2},
    "only ramps": {"kinds": tuple(kind for kind in KINDS if kind.basis == "ramps")},
    "only periodic features": {"kinds": tuple(kind for kind in KINDS if kind.basis != "ramps")},
    "no dropout or weight decay": {
        "kinds": tuple(kind._replace(dropout=0, weight_decay=0) for kind in KINDS)
    },
    "twice the width": {"hidden_sizes": tuple(2 * size for size in EnsembleConfig.hidden_sizes)},
}


def compute_mean_error(seed, changes):
    """Return the geometric mean of the test errors."""
    errors = []
    for name, table in tables.TUNING.items():
        X, y, X_test, y_test = tables.load_split(name)
        model, X, X_test = make_polymlp(X, X_test, table.is_classification, seed)
        model._config = replace(model._config, **changes)
        model.fit(X, y)
        errors.append(compute_error(model, X_test, y_test, getattr(model, "classes_", None)))
    return np.exp(np.log(errors).mean())


def main():
    print_header(["change", "error"])
    base_error = compute_mean_error(0, {})
    for label, changes in CHANGES.items():
        error = compute_mean_error(0 if changes else 1, changes)
        print_row([label, f"{error / base_error - 1:+.1%}"])


if __name__ == "__main__":
    main()
