"""The keys of `Network`, its training state, and the built-in activations and losses."""

import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

from polymlp.backend import Backend
from polymlp.config_key import ConfigKey, get_config_key
from polymlp.io.schema.custom import build_key, get_key_fields
from polymlp.io.schema.layers import build_layer, get_layer_fields, migrate_dense_layer
from polymlp.io.schema.record import Fields, Migration, Record
from polymlp.network import Network, get_model, require_standard_methods
from polymlp.schedules import Cosine, Exponential, Staircase
from polymlp.state import BestEpoch, Snapshot, TrainingState
from polymlp.types import Array

RECORDS = {
    "Identity": Record("polymlp.activations:Identity"),
    "ReLU": Record("polymlp.activations:ReLU"),
    "LeakyReLU": Record("polymlp.activations:LeakyReLU", {"slope": "slope"}),
    "Sigmoid": Record("polymlp.activations:Sigmoid"),
    "Tanh": Record("polymlp.activations:Tanh"),
    "Softmax": Record("polymlp.activations:Softmax"),
    "SiLU": Record("polymlp.activations:SiLU"),
    "GELU": Record("polymlp.activations:GELU"),
    "SELU": Record("polymlp.activations:SELU"),
    "Mish": Record("polymlp.activations:Mish"),
    "Softplus": Record("polymlp.activations:Softplus"),
    "Sine": Record("polymlp.activations:Sine"),
    "Exp": Record("polymlp.activations:Exp"),
    "Sort": Record("polymlp.activations:Sort"),
    "SquaredError": Record("polymlp.losses:SquaredError"),
    "HalfSquaredError": Record("polymlp.losses:HalfSquaredError"),
    "AbsoluteError": Record("polymlp.losses:AbsoluteError"),
    "Huber": Record("polymlp.losses:Huber", {"delta": "delta"}),
    "Quantile": Record("polymlp.losses:Quantile", {"quantile": "quantile"}),
    "CrossEntropy": Record("polymlp.losses:CrossEntropy"),
    "Poisson": Record("polymlp.losses:Poisson"),
    "Gamma": Record("polymlp.losses:Gamma"),
    "Tweedie": Record("polymlp.losses:Tweedie", {"power": "power"}),
}

_STATE_ATTRIBUTES = {
    "seed": "seed",
    "epochs": "epoch_count",
    "optimizer": "optimizer",
    "frozen": "frozen_names",
    "steps": "step_count",
    "schedule_start": "schedule_start",
    "end_epoch": "end_epoch",
    "early_stop": "early_stop",
}


def get_network_fields(network: Network) -> Fields:
    require_standard_methods(network)
    model = get_model(network)
    to_numpy = network.backend.to_numpy
    fields: Fields = {
        "layers": [get_layer_fields(layer) for layer in network.layers],
        "dtype": network.dtype,
        "feature_names": network.feature_names,
        "target_names": network.target_names,
        "best_epoch": None,
    }
    if best := model.best_epoch:
        fields["best_epoch"] = {
            "parameters": [to_numpy(parameter) for parameter in best.snapshot.parameters],
            "validation_loss": best.validation_loss,
            **_get_state_fields(best.snapshot.training_state, network.backend),
        }
    return fields | _get_state_fields(model.training_state, network.backend)


def _get_state_fields(state: TrainingState, backend: Backend) -> Fields:
    fields = {key: getattr(state, name) for key, name in _STATE_ATTRIBUTES.items()}
    fields["moments"] = [backend.to_numpy(moment) for moment in state.moments]
    schedule = state.schedule
    fields["schedule"] = get_key_fields(schedule) if isinstance(schedule, ConfigKey) else schedule
    return fields


def build_network(fields: Fields, backend: Backend, custom: Iterable[Any]) -> Network:
    layers = [build_layer(layer_fields, custom) for layer_fields in fields["layers"]]
    network = Network(layers, backend, fields["dtype"], fields["seed"])
    model = get_model(network)
    model.training_state = _build_state(fields, network)
    network.feature_names, network.target_names = fields["feature_names"], fields["target_names"]
    if best := fields["best_epoch"]:
        parameters = _convert_parameter_sets(best["parameters"], 1, (), network)
        state = _build_state(best, network)
        model.best_epoch = BestEpoch(Snapshot(parameters, state), best["validation_loss"])
    return network


def _build_state(fields: Fields, network: Network) -> TrainingState:
    moment_count = operator.index(fields["optimizer"][1]) if fields["optimizer"] else 0
    moments = _convert_parameter_sets(fields["moments"], moment_count, fields["frozen"], network)
    schedule = fields["schedule"]
    schedule = build_key(schedule) if isinstance(schedule, dict) else schedule
    state = {name: fields[key] for key, name in _STATE_ATTRIBUTES.items()}
    return TrainingState(moments=moments, schedule=schedule, **state)


def _convert_parameter_sets(
    arrays: list[Array], set_count: int, excluded_names: Sequence[str], network: Network
) -> list[Array]:
    """Move `arrays`, `set_count` for each parameter that is not excluded, to the device."""
    parameters = network.get_parameters()
    expected = [tuple(p.shape) for name, p in parameters.items() if name not in excluded_names]
    shapes = [array.shape for array in arrays]
    # The length first, because a corrupt count could make `expected * set_count` enormous.
    if len(shapes) != set_count * len(expected) or shapes != expected * set_count:
        raise LookupError("the shapes of the training state differ from the parameters'")
    return [network.backend.asarray(array, network.dtype) for array in arrays]


_FORMAT_1_OPTIMIZER_NAMES = {"PaperAdam": "SklearnAdam", "VelocitySGD": "SklearnSGD"}
_FORMAT_1_NUMBER = r"(?:np\.\w+\()?([-+.\de]+)\)?"  # "0.5" or "np.float64(0.5)"
_FORMAT_1_SCHEDULES: dict[str, Any] = {
    r"Cosine\(epochs=#, warmup=#, floor=#\)": Cosine,
    r"Exponential\(factor=#\)": Exponential,
    r"Staircase\(every=#, factor=#\)": Staircase,
}


def _migrate_schedule(name: str | None) -> Fields | str | None:
    """Convert a built-in schedule's `repr` to its key. A user's schedule keeps its name."""
    if name == "_Rate()":
        return get_key_fields(ConfigKey("SklearnSchedule", {}))
    for pattern, cls in _FORMAT_1_SCHEDULES.items():
        if match := re.fullmatch(pattern.replace("#", _FORMAT_1_NUMBER), name or ""):
            if "np.float32" in match[0]:  # its repr is shorter than its value
                return name
            arguments = [int(text) if text.isdecimal() else float(text) for text in match.groups()]
            return get_key_fields(get_config_key(cls(*arguments)))
    return name


def _migrate_network(fields: Fields) -> tuple[str, Fields]:
    absent = dict.fromkeys(("feature_names", "target_names", "best_epoch", "early_stop"))
    fields = fields | absent | {"end_epoch": 0, "schedule": _migrate_schedule(fields["schedule"])}
    fields |= {"dtype": fields["layers"][0][0].dtype.name, "frozen": ()}
    fields["layers"] = [migrate_dense_layer(*layer) for layer in fields["layers"]]
    if fields["optimizer"]:
        name, moment_count = fields["optimizer"]
        fields["optimizer"] = _FORMAT_1_OPTIMIZER_NAMES.get(name, name), moment_count
    return "Network", fields


MIGRATIONS: dict[str, Migration] = {"Network": _migrate_network}
