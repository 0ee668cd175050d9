"""The data of many networks. Each distinct array is validated once, and X is never copied."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from polymlp.data.column_order import ColumnNames, ColumnOrder
from polymlp.data.dataset import Dataset
from polymlp.network import get_column_order
from polymlp.training.batch_sources import ArraySource
from polymlp.training.fit import Fit
from polymlp.training.inputs import InputReader


class Inputs(NamedTuple):
    source: ArraySource
    validation: Dataset | None
    column_order: ColumnOrder
    array_keys: tuple[Hashable, ...]
    """For X, y and the sample weights, a key that is equal for networks that share that array."""


class SharedInputReader:
    """Caches by the identity of the caller's arguments, which outlive it."""

    def __init__(self, X: Any) -> None:
        self._X = X
        # A network that was trained before may expect the columns of X in another order.
        self._features: dict[ColumnNames, tuple[Any, ColumnNames]] = {}
        self._sources: dict[Hashable, tuple[ArraySource, ColumnOrder]] = {}
        self._validation_sets: dict[Hashable, Dataset | None] = {}

    def read_inputs(
        self, fit: Fit, y: Any, sample_weight: Any, validation: Sequence[Any] | None
    ) -> Inputs:
        network: Any = fit.network
        array_keys = network.feature_names, (id(y), network.target_names), id(sample_weight)
        source_key = array_keys, fit.config.has_predictable_scalars
        if source_key not in self._sources:
            order = get_column_order(network)
            self._sources[source_key] = self._make_source(fit, order, y, sample_weight)
        source, order = self._sources[source_key]
        fit.model.adapt_layout(source.data)

        validation_key = order.feature_names, order.target_names, *map(id, validation or ())
        if validation_key not in self._validation_sets:
            reader = InputReader(fit.model, fit.config, order, fit.communicator)
            self._validation_sets[validation_key] = reader.read_validation(validation)
        return Inputs(source, self._validation_sets[validation_key], order, array_keys)

    def _make_source(
        self, fit: Fit, order: ColumnOrder, y: Any, sample_weight: Any
    ) -> tuple[ArraySource, ColumnOrder]:
        key = order.feature_names
        X, feature_names = self._features.get(key, (self._X, key))
        order = replace(order, feature_names=feature_names)
        reader = InputReader(fit.model, fit.config, order, fit.communicator)
        source = reader.make_source(X, y, sample_weight)
        assert isinstance(source, ArraySource)
        data = source.data
        converted_X = (data.dense_arrays or [*data.arrays.values()])[0]
        self._features[key] = converted_X, reader.column_order.feature_names
        return source, reader.column_order
