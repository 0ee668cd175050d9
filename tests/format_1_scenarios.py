"""The models in `format_1/scenarios`, and what is computed from each after loading.

Release 0.5.0 wrote the files, and `expected.json` from `compute_results`. Never rewrite them.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import polymlp
from polymlp import SGD, Adam, MLPClassifier, MLPRegressor
from polymlp.activations import LeakyReLU
from polymlp.losses import Huber
from polymlp.schedules import Cosine, Exponential, Staircase

DIRECTORY = Path(__file__).parent / "format_1" / "scenarios"
INDICES = np.arange(60)
X = np.stack([np.sin(INDICES), 50 * np.cos(3 * INDICES), INDICES % 7], axis=1)
LABELS = INDICES % 3
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
TIMES = pd.date_range("2024-01-01", periods=60, freq="37h", tz="America/New_York")
TABLE = FRAME.assign(
    b=np.where(INDICES % 5, X[:, 1], np.nan),
    flag=INDICES % 2 == 0,
    zoned=TIMES,
    day=TIMES.strftime("%Y-%m-%d"),
    wait=pd.to_timedelta(INDICES, "min"),
    region=np.array(["north", "North", "N/A", None])[INDICES % 4],
    answer=np.array(["TRUE", "false"])[INDICES // 3 % 2],
    postcode=[f"{index % 20 * 613:05}" for index in INDICES],
    constant=1,
    empty=None,
    identifier=[f"row-{index}" for index in INDICES],
)


class ScaledTanh(polymlp.Activation):
    def __init__(self, scale, offsets):
        self.scale, self.offsets = scale, offsets

    def __call__(self, xp, z):
        return self.scale * xp.tanh(z) + self.offsets[0]

    def derivative(self, xp, z, a):
        return self.scale * (1 - xp.tanh(z) ** 2)


class InverseTime:
    def __call__(self, epoch):
        return 1 / (1 + epoch)


def compute_decay(epoch):
    return 0.7**epoch


CUSTOM = [ScaledTanh(2.0, (0.1,))]
NETWORKS = {
    "adam_cosine": ("relu", {"optimizer": Adam(0.01), "schedule": Cosine(9, warmup=1)}),
    "momentum": (LeakyReLU(0.2), {"optimizer": SGD(0.01, 0.9), "schedule": Staircase(2)}),
    "plain_sgd": ("gelu", {"optimizer": SGD(0.01), "schedule": Exponential(0.8)}),
    "function": (CUSTOM[0], {"schedule": compute_decay, "dropout": 0.2}),
    "lambda": ("mish", {"schedule": lambda epoch: 1 - epoch / 10}),
    "callable": ("selu", {"schedule": InverseTime()}),
}
SMALL = {"hidden_layer_sizes": (4,), "max_iter": 3, "batch_size": 16, "random_state": 0}
ESTIMATORS = {
    "classifier_adam": (MLPClassifier(**SMALL), np.array(["a", "b", "c"])[LABELS]),
    "classifier_multilabel": (MLPClassifier(**SMALL, solver="sgd"), X > 0),
    "regressor_adaptive": (
        MLPRegressor(Huber(0.3), **SMALL, solver="sgd", learning_rate="adaptive", tol=9),
        100 * X[:, :2],
    ),
    "regressor_invscaling": (
        MLPRegressor("poisson", **SMALL, solver="sgd", learning_rate="invscaling"),
        LABELS,
    ),
    "regressor_custom": (MLPRegressor(**SMALL, activation=CUSTOM[0]), X[:, 0]),
}
TABULAR = {
    "tabular_classifier": (polymlp.TabularClassifier, np.stack([LABELS, INDICES % 4], axis=1)),
    "tabular_regressor": (polymlp.TabularRegressor, np.stack([INDICES, INDICES % 4], axis=1)),
}
NAMES = [*NETWORKS, *ESTIMATORS, *TABULAR]


def train(name, model):
    if name in NETWORKS:
        model.fit(X / 10, LABELS, epochs=3, batch_size=16, **NETWORKS[name][1])
    else:
        model.partial_fit(FRAME, ESTIMATORS[name][1])


def compute_results(name, model):
    """The outputs as loaded, then after more training or on rows outside the training range."""
    if name in TABULAR:
        predict = getattr(model, "predict_proba", None) or model.predict_quantiles
        later = TABLE.assign(a=5.0, day="2030-01-01", zoned=TIMES.tz_localize(None), region="west")
        return [np.concat(predict(table[:4]), axis=None).tolist() for table in (TABLE, later)]
    rows = X[:3] / 10 if name in NETWORKS else FRAME[:3]
    before = model.logits(rows).tolist()
    train(name, model)
    return [before, model.logits(rows).tolist()]


def load_model(name):
    return polymlp.load(DIRECTORY / f"{name}.safetensors", "numpy", custom=CUSTOM)
