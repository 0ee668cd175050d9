"""From parsed columns, through the encoder and the ensemble, to the ensemble's outputs."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.utils.validation import check_is_fitted

from polymlp.backend import Backend
from polymlp.data.tables import ColumnName
from polymlp.ensemble import Ensemble
from polymlp.estimators.tabular.table_encoder import TableEncoder
from polymlp.runtime.program_cache import CallCache
from polymlp.types import Array, Namespace

_MAX_CALL_ROWS = 128


class EnsembleOutputs(NamedTuple):
    """What a head makes predictions from."""

    outputs: Array
    """The members' combined logits, in float64 with shape (rows, outputs)."""
    values: dict[ColumnName, Array]
    """Each used column's parsed values."""
    has_known_entity: Array


class Predictor:
    """A fitted encoder and ensemble, with their compiled calls."""

    def __init__(self, encoder: TableEncoder, ensemble: Ensemble) -> None:
        self.encoder, self.ensemble = encoder, ensemble
        self._calls = CallCache()

    def compute_outputs(
        self, backend: Backend, row_count: int, values: dict[ColumnName, Array]
    ) -> EnsembleOutputs:
        """`values` has the parsed rows of each of the encoder's columns."""
        columns = list(values.values())
        if results := self._try_compiled_call(backend, row_count, columns):
            outputs, has_known_entity = results
        else:
            features = self.encoder.encode(backend, row_count, columns)
            outputs = self.ensemble.compute_outputs(backend, features)
            has_known_entity = features.has_known_entity
        return EnsembleOutputs(outputs, values, has_known_entity)

    def trace_outputs(self, xp: Namespace, arrays: list[Array]) -> list[Array]:
        """Return the outputs and `has_known_entity`, as one graph.

        `arrays` has tracers for the ensemble's `transposed_parameters`, and then for the parsed
        values, with shape (rows, columns).
        """
        *parameters, X = arrays
        scaled, ranks, codes, has_known_entity = self.encoder.encode_matrix(xp, X)
        blocks = self.encoder.layout.make_blocks(xp, scaled, ranks, codes)
        outputs = self.ensemble.trace_outputs(xp, parameters, blocks, has_known_entity)
        return [outputs, has_known_entity]

    def _try_compiled_call(
        self, backend: Backend, row_count: int, columns: list[Array]
    ) -> list[Array] | None:
        """A program copies the weights and computes a whole batch, which is slow for a few rows."""
        if row_count > _MAX_CALL_ROWS or not columns:
            return None
        arrays = [*self.ensemble.transposed_parameters, np.array(columns, float).T]
        # The more rows, the less a call saves. A first prediction never waits for its compilation.
        key, min_call_count = (backend, row_count), 1 + row_count
        call = self._calls.get_or_compile(
            key, min_call_count, backend, self.trace_outputs, arrays, has_dynamic_batch=True
        )
        return call(*arrays) if call else None


# Not an attribute of the estimator, because scikit-learn forbids `predict` to change one.
_PREDICTORS = WeakKeyDictionary[Any, Predictor]()


def get_predictor(estimator: Any) -> Predictor:
    """Return the cached predictor of the fitted tabular `estimator`, or else a new one."""
    predictor = _PREDICTORS.get(estimator)
    if predictor is None or predictor.ensemble is not getattr(estimator, "ensemble_", None):
        check_is_fitted(estimator)
        predictor = _PREDICTORS[estimator] = Predictor(estimator.encoder_, estimator.ensemble_)
    return predictor
