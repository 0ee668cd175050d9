"""From the parsed columns of a table to its features.

Each column gives *series* of numbers: its values, a date's parts, or a category's target
encodings. So do each encoded pair and the entity. A series with over two values becomes a numerical
feature. Frequent levels, series with two values and missing values become *codes*, then indicators.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from polymlp.backend import Backend
from polymlp.data.tables import Column, ColumnName
from polymlp.estimators.tabular.date_parts import DATE_PART_COUNT, compute_date_parts
from polymlp.estimators.tabular.encoding import (
    ColumnEncoder,
    NumericalEncoder,
    PairEncoder,
    ParsedColumn,
    TrainingRows,
)
from polymlp.estimators.tabular.entity_encoding import EntityEncoder
from polymlp.estimators.tabular.features import FeatureLayout, Features, Sources
from polymlp.estimators.tabular.pair_selection import select_pairs
from polymlp.estimators.tabular.stacked_encoders import (
    ContinuousEncoders,
    OneHotEncoders,
    TargetEncoders,
    ThresholdEncoders,
)
from polymlp.estimators.tabular.target_encoding import TargetEncodingData
from polymlp.programs import Call
from polymlp.runtime.program_cache import CallCache
from polymlp.types import Array, Namespace

_CHUNK_ELEMENTS = 2**14  # Series times rows, so that the intermediate arrays stay in the cache.
_MIN_CHUNK_ROWS = 128
_BREAK_EVEN_ELEMENTS = 3_000_000  # Series times rows, on which a compilation repays its time.


class _Series(NamedTuple):
    row: int
    """Its index in the concatenation of the columns, the target encodings and the dates' parts."""
    position: tuple[int, int]
    """The index of its column or pair, and its own index there."""
    sources: Sources
    encoder: NumericalEncoder


class _Code(NamedTuple):
    """A code from −1 upward, of which value i sets an indicator whose mean is `means[i]`."""

    position: tuple[int, int]
    """As that of `_Series`. It orders the indicators."""
    sources: Sources
    means: Array


class TableEncoder:
    """Encodes all the columns of some rows at once.

    Args:
        columns: the encoders of the used columns.
        pairs: those of pairs of them.
        entity: that of the entities that some of them identify together, if any.
    """

    def __init__(
        self, columns: list[ColumnEncoder], pairs: list[PairEncoder], entity: EntityEncoder | None
    ) -> None:
        self.columns, self.pairs, self.entity = columns, pairs, entity
        names = [column.name for column in columns]
        self._key_columns = np.array([*map(names.index, entity.names if entity else ())], int)
        kinds = np.array([column.kind for column in columns], str)
        self._category_columns = np.flatnonzero(kinds == "category")
        self._date_columns = np.flatnonzero(kinds == "date")
        self._prepare_categories()
        self._prepare_series()
        self._calls = CallCache()

    @classmethod
    def fit(
        cls,
        backend: Backend,
        columns: list[ParsedColumn],
        data: TargetEncodingData,
        entity_key: Sequence[int] = (),
    ) -> tuple[TableEncoder, Features]:
        """Also return the features of the training rows, with out-of-fold target encodings.

        `entity_key` has the indices of the `columns` that together identify an entity.
        """
        encoders, rows = list[ColumnEncoder](), list[TrainingRows]()
        categories, is_identifier = list[ParsedColumn](), list[bool]()
        for column in columns:
            encoder, column_rows = ColumnEncoder.fit(column, data)
            if encoder.is_used:
                encoders.append(encoder)
                rows.append(column_rows)
                if encoder.categorical_encoder:
                    categories.append(column)
                    is_identifier.append(encoder.categorical_encoder.is_identifier)
        target_encodings = [series for column in rows for series in column.target_encodings]

        pairs = []
        for first, second in select_pairs(categories, is_identifier, data):
            has_identifier = is_identifier[first] or is_identifier[second]
            pair, series = PairEncoder.fit(
                categories[first], categories[second], data, has_identifier
            )
            if pair.is_used:
                pairs.append(pair)
                target_encodings += series

        entity, used_names = None, {encoder.name for encoder in encoders}
        key_columns = [columns[index] for index in entity_key if columns[index].name in used_names]
        # A single categorical column is its own identifier.
        if [column.kind for column in key_columns] not in ([], ["category"]):
            candidate, series = EntityEncoder.fit(key_columns, data)
            if candidate.is_used:
                entity, target_encodings = candidate, target_encodings + series

        table_encoder = cls(encoders, pairs, entity)
        values = [*(column.values for column in rows), *target_encodings]
        return table_encoder, table_encoder.encode(backend, len(data.weights), values)

    def parse(self, columns: Mapping[ColumnName, Column]) -> dict[ColumnName, Array]:
        """Return the values of each used column, as `encode` takes them."""
        return {encoder.name: encoder.parse(columns[encoder.name]) for encoder in self.columns}

    def encode(self, backend: Backend, row_count: int, values: Sequence[Array]) -> Features:
        """Return the features of `values`, which are the columns of X in `encode_matrix`."""
        numerical_shape = row_count, len(self.layout.numerical_sources)
        arrays: tuple[Array, ...] = (
            np.empty(numerical_shape, np.float32),
            np.empty(numerical_shape, np.float32),
            np.empty((row_count, self._code_count), np.int8),
            np.empty(row_count, bool),
        )
        chunk_count = row_count // max(_MIN_CHUNK_ROWS, _CHUNK_ELEMENTS // (1 + self._series_count))
        call = self._get_compiled_call(backend, row_count, len(values)) if chunk_count else None
        bounds = np.linspace(0, row_count, 1 + max(1, chunk_count), dtype=int)
        for start, stop in pairwise(bounds.tolist()):
            X = np.array([column[start:stop] for column in values], float)
            X = X.reshape(len(values), stop - start).T
            if not (results := call and call(X)):
                with np.errstate(over="ignore"):
                    results = self.encode_matrix(np, X)
            for array, result in zip(arrays, results):
                array[start:stop] = result
        return Features(self.layout, *arrays)

    def encode_matrix(self, xp: Namespace, X: Array) -> list[Array]:
        """Return the four arrays of `Features`. This can be traced.

        A trace has no empty arrays, so one column of zeros stands for no columns.

        Args:
            X: the parsed values of `columns`, in float64 with shape (rows, columns). In training,
                further columns hold the target encodings, which are otherwise looked up.
        """
        scaled = ranks = xp.zeros((1, X.shape[0]))
        has_known_entity = xp.zeros((X.shape[0],), dtype=xp.bool)
        X = X.mT
        has_target_encodings = X.shape[0] > len(self.columns)
        series_parts, codes = [X], []
        if len(self._category_columns):
            levels = xp.astype(xp.take(X, self._category_columns, axis=0), xp.int64)
            codes.append(self._one_hot_encoders.encode(xp, levels))
            if self._target_encoders.series_count and not has_target_encodings:
                series_parts.append(self._target_encoders.encode(xp, levels))
            if self._known_level_counts.any():
                has_known_entity = xp.sum(levels < self._known_level_counts, axis=0) > 0
        if self.entity:
            if not has_target_encodings:
                series_parts.append(self.entity.encode(xp, xp.take(X, self._key_columns, axis=0)))
            log_row_counts = series_parts[-1][-1, :]
            has_known_entity = has_known_entity | (log_row_counts > 0)
        if len(self._date_columns):
            series_parts += compute_date_parts(xp, xp.take(X, self._date_columns, axis=0))

        series = xp.concat(series_parts)
        if len(self._continuous_series):
            continuous = xp.take(series, self._continuous_series, axis=0)
            scaled, ranks = self._continuous_encoders.encode(xp, continuous)
        if len(self._binary_series):
            binary = xp.take(series, self._binary_series, axis=0)
            codes.append(self._threshold_encoders.encode(xp, binary))
        if len(self._incomplete_series):
            incomplete = xp.take(series, self._incomplete_series, axis=0)
            codes.append(xp.astype(~xp.isnan(incomplete), xp.int32))
        scaled, ranks = xp.astype(scaled, xp.float32), xp.astype(ranks, xp.float32)
        codes = codes or [xp.zeros((1, X.shape[1]), dtype=xp.int32)]
        return [scaled.mT, ranks.mT, xp.concat(codes).mT, has_known_entity]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.columns, self.pairs, self.entity)  # The rest is derived.

    def _get_compiled_call(self, backend: Backend, row_count: int, width: int) -> Call | None:
        """Return `encode_matrix` compiled, once tables of this size have made that worthwhile."""
        key = backend, width
        min_call_count = 1 + _BREAK_EVEN_ELEMENTS // (row_count * (1 + self._series_count))

        def encode_inputs(xp: Namespace, inputs: list[Array]) -> list[Array]:
            return self.encode_matrix(xp, *inputs)

        examples = [np.empty((1, width))]
        return self._calls.get_or_compile(
            key, min_call_count, backend, encode_inputs, examples, has_dynamic_batch=True
        )

    def _prepare_categories(self) -> None:
        categories = {c.name: c.categorical_encoder for c in self.columns if c.categorical_encoder}
        encoders, indices = list(categories.values()), {n: i for i, n in enumerate(categories)}
        pair_columns = [(indices[pair.names[0]], indices[pair.names[1]]) for pair in self.pairs]
        self._one_hot_encoders = OneHotEncoders(encoders)
        self._target_encoders = TargetEncoders(encoders, self.pairs, pair_columns)
        known_level_counts = [len(encoder.levels) * encoder.is_identifier for encoder in encoders]
        self._known_level_counts = np.array(known_level_counts, np.int64)[:, None]

    def _list_series(self) -> list[_Series]:
        """Return the series in the order of the features: by column, by pair, and the entity's."""
        date_count = len(self._date_columns)
        next_target_row = len(self.columns)
        entities = [self.entity] if self.entity else []
        next_date_row = next_target_row + self._target_encoders.series_count
        next_date_row += sum(len(entity.numerical_encoders) for entity in entities)
        series = []
        owners: list[ColumnEncoder | PairEncoder | EntityEncoder]
        owners = [*self.columns, *self.pairs, *entities]
        for owner_index, owner in enumerate(owners):
            sources = (owner.name,) if isinstance(owner, ColumnEncoder) else owner.names
            if not isinstance(owner, ColumnEncoder) or owner.categorical_encoder:
                first_row = next_target_row
                next_target_row += len(owner.numerical_encoders)
                rows = [*range(first_row, next_target_row)]
            elif owner.kind == "date":
                part_rows = (next_date_row + date_count * part for part in range(DATE_PART_COUNT))
                rows = [owner_index, *part_rows]
                next_date_row += 1
            else:
                rows = [owner_index]
            series += [
                _Series(row, (owner_index, index), sources, encoder)
                for index, (row, encoder) in enumerate(zip(rows, owner.numerical_encoders))
            ]
        return series

    def _prepare_series(self) -> None:
        all_series = self._list_series()
        continuous = [series for series in all_series if len(series.encoder.knots) > 2]
        binary = [series for series in all_series if len(series.encoder.knots) == 2]
        incomplete = [series for series in all_series if series.encoder.has_missing_indicator]
        self._series_count = len(all_series)
        self._continuous_series, self._binary_series, self._incomplete_series = (
            np.array([series.row for series in group], int)
            for group in (continuous, binary, incomplete)
        )
        self._continuous_encoders = ContinuousEncoders([series.encoder for series in continuous])
        self._threshold_encoders = ThresholdEncoders([series.encoder for series in binary])

        codes = [
            _Code((index, 0), (column.name,), column.categorical_encoder.one_hot_means)
            for index, column in enumerate(self.columns)
            if column.categorical_encoder
        ]
        codes += [_Code(s.position, s.sources, [1 - 2 * s.encoder.ranks[0]]) for s in binary]
        codes += [_Code(s.position, s.sources, [s.encoder.missing_fraction]) for s in incomplete]
        self._code_count = len(codes)
        self.layout = _make_layout([series.sources for series in continuous], codes)


def _make_layout(numerical_sources: list[Sources], codes: list[_Code]) -> FeatureLayout:
    order = sorted(range(len(codes)), key=lambda index: codes[index].position)
    indicators = [(index, level) for index in order for level in range(len(codes[index].means))]
    return FeatureLayout(
        numerical_sources,
        indicator_sources=[codes[index].sources for index, _ in indicators],
        code_indices=np.array([index for index, _ in indicators], int),
        levels=np.array([level for _, level in indicators], np.int8),
        means=np.array([codes[index].means[level] for index, level in indicators], np.float32),
    )
