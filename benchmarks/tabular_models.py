"""The models that `tabular.py` compares, with the preprocessing that each one needs.

A factory returns an unfitted model, and `X_train` and `X_test` in the form that it accepts.
"""

import logging
from functools import partial

import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold

BAGGING_FOLD_COUNT = 8
# CatBoost chooses its default learning rate for 1,000 trees, so early stopping keeps that limit.
EARLY_STOPPING_ROUNDS = 50


def make_polymlp(X_train, X_test, is_classification, seed, effort=1):
    from polymlp import TabularClassifier, TabularRegressor

    model_class = TabularClassifier if is_classification else TabularRegressor
    return model_class(effort, random_state=seed), X_train, X_test


def make_catboost(X_train, X_test, is_classification, seed):
    """CatBoost rejects missing categories, so they become a level."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    names = get_text_columns(X_train)
    model_class = CatBoostClassifier if is_classification else CatBoostRegressor
    model = model_class(cat_features=names, random_seed=seed, verbose=0, allow_writing_files=False)
    frames = (frame.astype(dict.fromkeys(names, "str")) for frame in (X_train, X_test))
    return model, *(frame.fillna(dict.fromkeys(names, "missing")) for frame in frames)


class BaggedModel:
    """Averages one model per fold, each stopped early on the rows that it holds out."""

    def __init__(self, model, splitter):
        self.model, self.splitter = model, splitter

    def fit(self, X, y):
        self.members = []
        for train, validation in self.splitter.split(X, y):
            member = type(self.model)(**self.model.get_params())
            eval_set = X.iloc[validation], y[validation]
            options = {"eval_set": eval_set, "early_stopping_rounds": EARLY_STOPPING_ROUNDS}
            self.members.append(member.fit(X.iloc[train], y[train], **options))

    def predict(self, X):
        return np.mean([member.predict(X) for member in self.members], axis=0)

    def predict_proba(self, X):
        return np.mean([member.predict_proba(X) for member in self.members], axis=0)


def make_bagged_catboost(X_train, X_test, is_classification, seed):
    model, *frames = make_catboost(X_train, X_test, is_classification, seed)
    splitter_class = StratifiedKFold if is_classification else KFold
    splitter = splitter_class(BAGGING_FOLD_COUNT, shuffle=True, random_state=seed)
    return BaggedModel(model, splitter), *frames


def make_lightgbm(X_train, X_test, is_classification, seed):
    from lightgbm import LGBMClassifier, LGBMRegressor

    model_class = LGBMClassifier if is_classification else LGBMRegressor
    return model_class(random_state=seed, verbose=-1), *convert_to_categorical(X_train, X_test)


def make_realmlp(X_train, X_test, is_classification, seed):
    """RealMLP rejects missing numbers, so they are imputed with the training medians."""
    import torch

    # pytabkit imports this decorator for its activations, and PyTorch no longer has it.
    torch.jit.script = lambda function: function
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    logging.disable()
    # Its documentation gives these settings for the AUC and the log loss, as TabArena uses them.
    classifier_class = partial(RealMLP_TD_Classifier, val_metric_name="cross_entropy", use_ls=False)
    model_class = classifier_class if is_classification else RealMLP_TD_Regressor
    medians = X_train.median(numeric_only=True)
    frames = [frame.fillna(medians) for frame in convert_to_categorical(X_train, X_test)]
    return model_class(random_state=seed, device="cpu"), *frames


def get_text_columns(X):
    return list(X.select_dtypes(exclude=["number", "bool"]).columns)


def convert_to_categorical(X_train, X_test):
    """Return both frames with their text columns as the category dtype."""
    dtypes = dict.fromkeys(get_text_columns(X_train), "category")
    return X_train.astype(dtypes), X_test.astype(dtypes)


MODEL_FACTORIES = {
    "CatBoost": make_catboost,
    "polymlp": make_polymlp,
    "effort=4": partial(make_polymlp, effort=4),
    "effort=0.1": partial(make_polymlp, effort=0.1),
    "LightGBM": make_lightgbm,
    "bagged CatBoost": make_bagged_catboost,
    "RealMLP": make_realmlp,
}
