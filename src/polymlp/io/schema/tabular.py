"""The keys of `TabularClassifier` and `TabularRegressor`."""

from typing import Any

import numpy as np

from polymlp.io.schema.record import Fields, Migration, Record, map_same_names, rename_keys

_PACKAGE = "polymlp.estimators.tabular"
# `backend` and `callbacks` belong to the running program, and are not saved.
_ARGUMENTS = map_same_names("effort", "categorical", "random_state", "time_limit", "verbose")
_FITTED = {
    "feature_names_in": "feature_names_in_",
    "n_features_in": "n_features_in_",
    "column_kinds": "column_kinds_",
    "target_names": "target_names_",
    "ensemble": "ensemble_",
    "encoder": "encoder_",
    "head": "head_",
    "validation_loss_curve": "validation_loss_curve_",
    "feature_importances": "feature_importances_",
}

RECORDS = {
    "TabularClassifier": Record(
        f"{_PACKAGE}.classifier:TabularClassifier",
        _ARGUMENTS | map_same_names("class_weight"),
        _FITTED | {"classes": "classes_"},
    ),
    "TabularRegressor": Record(
        f"{_PACKAGE}.regressor:TabularRegressor",
        _ARGUMENTS | map_same_names("loss"),
        _FITTED,
    ),
    "ClassificationHead": Record(
        f"{_PACKAGE}.heads.classification:ClassificationHead",
        map_same_names("log_priors", "log_weights", "calibrations"),
    ),
    "RegressionHead": Record(
        f"{_PACKAGE}.heads.regression:RegressionHead",
        map_same_names(
            "trends", "link", "scaling", "mean_link", "transformed_range", "bounds", "calibrations"
        ),
    ),
    "Ensemble": Record(
        "polymlp.ensemble.model:Ensemble",
        map_same_names("parameters", "activation", "member_weights"),
    ),
    "TableEncoder": Record(
        f"{_PACKAGE}.table_encoder:TableEncoder", map_same_names("columns", "pairs", "entity")
    ),
    "EntityEncoder": Record(
        f"{_PACKAGE}.entity_encoding:EntityEncoder",
        map_same_names("names", "hash", "keys", "target_encodings", "numerical_encoders"),
    ),
    "EntityHash": Record(
        f"{_PACKAGE}.entity_encoding:EntityHash", map_same_names("values", "multipliers")
    ),
    "PairEncoder": Record(
        f"{_PACKAGE}.encoding:PairEncoder",
        map_same_names("names", "keys", "target_encodings", "numerical_encoders"),
    ),
    "ColumnEncoder": Record(
        f"{_PACKAGE}.encoding:ColumnEncoder",
        map_same_names("name", "cell_format", "numerical_encoders", "categorical_encoder")
        | {"column_kind": "kind"},
    ),
    "NumericalEncoder": Record(
        f"{_PACKAGE}.encoding:NumericalEncoder",
        map_same_names("knots", "ranks", "median", "missing_fraction") | {"spread": "iqr"},
    ),
    "CategoricalEncoder": Record(
        f"{_PACKAGE}.encoding:CategoricalEncoder",
        map_same_names(
            "levels", "frequent_codes", "frequencies", "target_encodings", "is_identifier"
        ),
    ),
    "NumberFormat": Record(
        f"{_PACKAGE}.parsing.numbers:NumberFormat", map_same_names("unit", "decimal_mark")
    ),
    "DateFormat": Record(
        f"{_PACKAGE}.parsing.time_zones:DateFormat",
        map_same_names("order", "time_zone", "utc_offsets"),
    ),
    "DurationFormat": Record(
        f"{_PACKAGE}.parsing.durations:DurationFormat", map_same_names("has_optional_hours")
    ),
    "SinhLink": Record(
        f"{_PACKAGE}.heads.link:SinhLink", map_same_names("offset", "scale", "is_skewed")
    ),
    "LogLink": Record(f"{_PACKAGE}.heads.link:LogLink", map_same_names("means", "unit")),
    "Trend": Record(
        f"{_PACKAGE}.trend:Trend",
        map_same_names(
            "name",
            "is_logarithmic",
            "knots",
            "inner_effects",
            "slopes",
            "slope_deviations",
            "curvatures",
        ),
    ),
}


def _migrate_estimator(fields: Fields, **new_fields: Any) -> Fields:
    """Format 1 kept the encoders of unused columns."""
    encoders = fields["fitted"].pop("encoders")
    columns = [encoder for encoder in encoders if encoder.is_used]
    encoder_fields: Fields = {"columns": columns, "pairs": [], "entity": None}
    new_fields["encoder"] = RECORDS["TableEncoder"].build_instance(encoder_fields)
    new_fields["column_kinds"] = {e.name: e.kind if e.is_used else "ignored" for e in encoders}
    new_fields["target_names"] = None
    return fields | {"fitted": fields["fitted"] | new_fields}


def _migrate_classifier(fields: Fields) -> tuple[str, Fields]:
    """Format 1 had no head, and one calibration for all rows."""
    fitted = fields["fitted"]
    log_priors = fitted.pop("log_priors")
    head_fields = {
        "log_priors": log_priors,
        "log_weights": [np.zeros(len(log_prior)) for log_prior in log_priors],
        "calibrations": np.stack([fitted.pop("factors")] * 2),
    }
    head = RECORDS["ClassificationHead"].build_instance(head_fields)
    return "TabularClassifier", _migrate_estimator(fields, head=head)


def _migrate_regressor(fields: Fields) -> tuple[str, Fields]:
    fitted = fields["fitted"]
    y_range = fitted.pop("y_range")
    head_fields = {
        "trends": [],
        "link": None,
        "mean_link": None,
        "scaling": fitted.pop("y_scaling"),
        "transformed_range": y_range,
        "bounds": y_range.copy(),
        "calibrations": np.stack([fitted.pop("places")] * 2),
    }
    head = RECORDS["RegressionHead"].build_instance(head_fields)
    return "TabularRegressor", _migrate_estimator(fields, head=head)


def _migrate_column_encoder(fields: Fields) -> tuple[str, Fields]:
    formats = {
        "number": RECORDS["NumberFormat"].build_instance({}),
        "date": RECORDS["DateFormat"].build_instance({"time_zone": "UTC"}),
        "duration": RECORDS["DurationFormat"].build_instance({}),
    }
    new_keys = {
        "holds": "column_kind",
        "quantities": "numerical_encoders",
        "categories": "categorical_encoder",
    }
    cell_format = formats.get(fields["holds"])
    return "ColumnEncoder", rename_keys(fields, new_keys) | {"cell_format": cell_format}


def _migrate_categorical_encoder(fields: Fields) -> tuple[str, Fields]:
    """Without target encodings, format 1 listed only the frequent levels."""
    levels, target_encodings = fields["texts"], fields["descriptions"]
    if not len(levels):
        levels = fields["common"]
        target_encodings = np.zeros((len(levels) + 1, 0))
    codes = {level: code for code, level in enumerate(levels)}
    return "CategoricalEncoder", {
        "levels": levels,
        "frequent_codes": np.array([codes[level] for level in fields["common"]], int),
        "frequencies": fields["shares"],
        "target_encodings": target_encodings,
        "is_identifier": False,
    }


_FORMAT_1_INPUT_PARAMETERS = {
    "b": "b",
    "by_rank": "rank_weight",
    "of_scaled": "scaled_skip",
    "of_rank": "rank_skip",
    "frequency": "frequency",
    "phase": "phase",
    "mix": "projection",
    "number_gain": "numerical_scale",
    "number_W": "numerical_W",
    "flag_gain": "indicator_scale",
    "flag_W": "indicator_W",
}


def _migrate_ensemble(fields: Fields) -> tuple[str, Fields]:
    """Qualify the parameter names by layer: "mix" becomes "0.projection", and "W2" "2.W"."""
    parameters = {}
    for name, values in fields["parameters"].items():
        if input_name := _FORMAT_1_INPUT_PARAMETERS.get(name):
            parameters[f"0.{input_name}"] = values
        else:
            parameters[f"{name[1:]}.{name[0]}"] = values
    if "0.rank_weight" in parameters:  # Format 1 had only periodic features.
        parameters["0.is_piecewise_linear"] = np.zeros_like(parameters["0.rank_weight"])
    fields = rename_keys(fields, {"votes": "member_weights"}) | {"parameters": parameters}
    return "Ensemble", fields | {"member_weights": fields["member_weights"][None]}


MIGRATIONS: dict[str, Migration] = {
    "TabularClassifier": _migrate_classifier,
    "TabularRegressor": _migrate_regressor,
    "Ensemble": _migrate_ensemble,
    "Encoder": _migrate_column_encoder,
    "Quantity": lambda fields: (
        "NumericalEncoder",
        rename_keys(fields, {"missing": "missing_fraction"}),
    ),
    "Categories": _migrate_categorical_encoder,
}
