"""Custom components are identified by their name and settings."""

import os
import pickle
import subprocess
import sys
import threading
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import polymlp
from polymlp import Activation, Layer, Network
from polymlp.activations import LeakyReLU
from polymlp.config_key import ConfigKey, get_config_key, is_same_config


class Configured(Activation):
    def __init__(self, setting):
        self.setting = setting

    def __call__(self, xp, z):
        return xp.tanh(z)

    def derivative(self, xp, z, a):
        return 1 - a * a


@dataclass(slots=True)
class Slotted:
    value: float


def make_cycle(value):
    items = [value]
    items.append(items)
    return items


def make_class_with_closure(value):
    class Scaled:
        def __call__(self):
            return value

    return Scaled()


SETTINGS = {
    "tuple": lambda value: (1, (value,)),
    "array": lambda value: np.array([value]),
    "long_array": lambda value: np.insert(np.zeros(100_000), 5001, value),
    "dict": lambda value: {"scale": value},
    "set": lambda value: {"a", "b", "c", str(value)},
    "object": lambda value: SimpleNamespace(inner=LeakyReLU(value)),
    "slots": Slotted,
    "decimal": Decimal,
    "class_attribute": lambda value: type("Options", (), {"scale": value})(),
    "partial": lambda value: partial(np.clip, a_max=value),
    "ufunc": lambda value: [np.sin, np.cos][value - 1],
    "closure": lambda value: lambda z: value * z,
    "method_closure": make_class_with_closure,
    "bound_method": lambda value: Configured(value).derivative,
    "default": lambda value: lambda z, scale=value: scale * z,
    "global": lambda value: eval("lambda z: scale * z", {"scale": value}),
    "constant": lambda value: eval(f"lambda z: {value}.5 * z"),
    "operator": lambda value: [lambda z: z + 1, lambda z: z - 1][value - 1],
    "cycle": make_cycle,
    "with_lock": lambda value: (threading.Lock(), value),
}


@pytest.mark.parametrize("make_setting", SETTINGS.values(), ids=SETTINGS)
def test_load_requires_same_settings(make_setting, tmp_path):
    Network.from_sizes([2, 3, 1], Configured(make_setting(1))).save(tmp_path / "model")
    matching = Configured(make_setting(1))
    different = Configured(make_setting(2))
    network = polymlp.load(tmp_path / "model", custom=[different, matching])
    assert network.layers[0].activation is matching
    with pytest.raises(ValueError, match=r"Configured.*differs in setting"):
        polymlp.load(tmp_path / "model", custom=[different])


def compute_all_keys():
    return [get_config_key(Configured(make_setting(1))) for make_setting in SETTINGS.values()]


def test_keys_are_equal_across_processes():
    script = (
        "import pickle, sys, test_config_key\n"
        "sys.stdout.buffer.write(pickle.dumps(test_config_key.compute_all_keys()))"
    )
    search_path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": search_path}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert pickle.loads(output) == compute_all_keys()


def test_other_python_version_compares_settings_but_not_bytecode():
    key = get_config_key(lambda z, scale=1: z + scale)
    saved = ConfigKey(key.name, key.settings, "cpython-299")
    assert saved.matches(get_config_key(lambda z, scale=1: scale + z))
    assert not saved.matches(get_config_key(lambda z, scale=2: z + scale))


def test_key_of_huge_object_is_bounded():
    deep_list = []
    exponential_list = [0]
    for _ in range(2000):
        deep_list = [deep_list]
        exponential_list = [exponential_list, exponential_list]
    huge_array = np.broadcast_to(0.0, (10**6, 10**5))
    for setting in (deep_list, exponential_list, huge_array, [0] * 10**6, "x" * 10**6, 10**5000):
        assert len(repr(get_config_key(Configured(setting)))) < 200


def test_cached_property_is_not_a_setting():
    class Cached(Configured):
        @cached_property
        def table(self):
            return np.arange(self.setting)

    instance = Cached(3)
    assert len(instance.table) == 3
    assert is_same_config(instance, Cached(3.0))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_warm_start_rejects_changed_activation():
    X = np.random.default_rng(0).normal(size=(20, 2))
    model = polymlp.MLPRegressor(activation=Configured((1,)), warm_start=True, max_iter=1)
    model.fit(X, X[:, 0])
    model.set_params(activation=Configured((1,))).fit(X, X[:, 0])
    with pytest.raises(ValueError, match="activation"):
        model.set_params(activation=Configured((5,))).fit(X, X[:, 0])


def test_layer_repr_shows_activation_settings():
    layer = Layer(1, 2, LeakyReLU(0.2))
    assert eval(repr(layer), vars(polymlp)).activation == LeakyReLU(0.2)
    assert repr(Layer(1, 2, Configured(3))) == "Layer(1, 2, activation=Configured(setting=3))"
