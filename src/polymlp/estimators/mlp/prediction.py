"""From raw X, through an MLP estimator's scaling and network, to raw outputs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from polymlp.backend import Backend
from polymlp.data.lazy import LazyRows
from polymlp.data.validation import check_features, check_finite, get_namespace, is_device_array
from polymlp.estimators.mlp.standardizer import Standardizer
from polymlp.estimators.scaling import Scaling
from polymlp.estimators.validation import check_has_network, to_lazy_if_large
from polymlp.inference import run_inference, try_compiled_call
from polymlp.network import Network, get_model
from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.runtime.program_cache import CallCache
from polymlp.sparse import SparseRows, exceeds_density_threshold, is_sparse
from polymlp.steps import PredictStep
from polymlp.types import Array

_HOST = NumpyBackend()
# A compiled call contains the scaling, which `partial_fit` may change between calls.
_MIN_COMPILED_CALL_COUNT = 20
_MAX_DENSIFIED_CELLS = 2**20  # A larger matrix is converted one batch at a time.
# In multiplications: the setup of a sparse product, and filling and scaling one dense cell.
_SPARSE_SETUP_COST, _DENSE_CELL_COST = 2**17, 32
# From a sigmoid output p to the columns of `predict_proba`: (1) or (1 − p, p), by class count.
_PROBABILITY_COLUMNS = {
    1: Scaling(offset=np.array([1]), scale=np.array([0])),
    2: Scaling(offset=np.array([1, 0]), scale=np.array([-1, 1])),
}


class Predictor:
    """A network between its input scaling and its postprocessing, with their compiled calls.

    `class_count` is None for a regressor.
    """

    def __init__(
        self, network: Network, standardizer: Standardizer, class_count: int | None
    ) -> None:
        self.network = network
        self.x_scaling, self._y_scaling = standardizer.x_scaling, standardizer.y_scaling
        self._is_standardized = standardizer.is_enabled
        has_one_output = network.layers[-1].n_out == 1
        self.has_flat_output = class_count is None and has_one_output
        self.output_scaling: Scaling | None = self._y_scaling
        """Its inverse transform gives the raw targets, or the columns of `predict_proba`."""
        self.output_dtype = network.dtype
        if class_count is not None:
            self.output_scaling = _PROBABILITY_COLUMNS[class_count] if has_one_output else None
        elif not self._y_scaling.fits_float32:
            self.output_dtype = "float64"
        self._can_compile = not (
            self.x_scaling.has_subnormal_scale or self._y_scaling.has_subnormal_scale
        )
        self.compiled_calls = CallCache()

    def is_current(self, network: Network, standardizer: Standardizer) -> bool:
        """Return whether this predictor was built from `network` and the present scalings."""
        return (
            self.network is network
            and self.x_scaling is standardizer.x_scaling
            and self._y_scaling is standardizer.y_scaling
        )

    def compute_outputs(self, step_type: type[PredictStep], X: Array) -> list[Array]:
        """Return the outputs of `step_type` for the raw, validated `X`, shape (samples, features).

        Those of `PredictStep` are postprocessed. Logits and hidden activations are the network's.
        """
        model = get_model(self.network)
        if type(X) is not np.ndarray and is_sparse(X):
            X = self._densify_if_faster(X)
        if type(X) is np.ndarray and self._can_compile:
            wrapper = partial(self._run_with_scaling, _HOST, step_type)
            outputs = try_compiled_call(
                model, step_type, X, self.compiled_calls, _MIN_COMPILED_CALL_COUNT, wrapper
            )
            if outputs:
                return outputs

        backend, X = model.backend, to_lazy_if_large(X)
        with backend.current():
            try:
                run_network = partial(run_inference, model, step_type)
                return self._run_with_scaling(backend, step_type, run_network, X)
            except ValueError:
                # Scaling can turn infinity into NaN, so report the raw value.
                check_finite("X", check_features(backend, "X", X, X.shape[1]), "float64")
                raise

    def compute_jacobian(self, X: Array) -> Array:
        """Return the derivatives of the postprocessed outputs, by the chain rule."""
        backend, dtype = self.network.backend, self.network.dtype
        X = X.toarray() if is_sparse(X) else X
        with backend.current():
            check_finite("X", X, "float64")
            inputs = self.preprocess(backend, X)
            jacobian = self.network.compute_jacobian(inputs)

            def convert(factors: Array) -> Array:
                return backend.asarray(factors, dtype) if is_device_array(backend, X) else factors

            if self._is_standardized:
                # A value that was clipped or imputed has no effect on the outputs.
                unlimited = replace(self.x_scaling, limits=None).transform(backend, X, dtype)
                is_effective = (inputs == unlimited)[:, None, :]
                xp = get_namespace(jacobian)
                jacobian = xp.where(is_effective, jacobian, 0.0) / convert(self.x_scaling.scale)
            if self.output_scaling:
                return jacobian * convert(self.output_scaling.scale[:, None])
            return jacobian

    def preprocess(self, backend: Backend, X: Array) -> Array:
        """Return the raw `X` in the network's units. This can be traced."""
        if not self._is_standardized:
            return X
        return self.x_scaling.transform(backend, X, self.network.dtype)

    def postprocess(self, backend: Backend, outputs: Array) -> Array:
        """Return probabilities or raw targets for the network's `outputs`. This can be traced."""
        if self.output_scaling is None:
            return outputs
        dtype = self.network.dtype if is_device_array(backend, outputs) else self.output_dtype
        y = self.output_scaling.inverse_transform(backend, outputs, dtype)
        return y[:, 0] if self.has_flat_output else y

    def _run_with_scaling(
        self,
        backend: Backend,
        step_type: type[PredictStep],
        run_network: Callable[[Array], list[Array]],
        X: Array,
    ) -> list[Array]:
        X = self.preprocess(backend, X)
        # The network does not validate the structure of `SparseRows` again.
        outputs = run_network(SparseRows(X) if is_sparse(X) else X)
        return [self.postprocess(backend, *outputs)] if step_type is PredictStep else outputs

    def _densify_if_faster(self, X: Any) -> Array:
        """Return the CSR matrix `X` as dense rows if it is small or has few zeros."""
        cell_count = X.shape[0] * X.shape[1]
        dense_cost = cell_count * (self.network.layers[0].n_out + _DENSE_CELL_COST)
        if dense_cost > _SPARSE_SETUP_COST and not exceeds_density_threshold(X):
            return X
        if cell_count > _MAX_DENSIFIED_CELLS:
            return LazyRows(SparseRows(X), X.dtype)
        return X.toarray()


# Not an attribute of the estimator, because scikit-learn forbids `predict` to change one.
_PREDICTORS = WeakKeyDictionary[Any, Predictor]()


def get_predictor(estimator: Any) -> Predictor:
    """Return the cached predictor of the fitted MLP `estimator`, or a new one if that is stale."""
    check_has_network(estimator)
    network, standardizer = estimator.network_, estimator.standardizer_
    predictor = _PREDICTORS.get(estimator)
    if predictor is None or not predictor.is_current(network, standardizer):
        classes = getattr(estimator, "host_classes_", None)
        class_count = None if classes is None else len(classes)
        predictor = _PREDICTORS[estimator] = Predictor(network, standardizer, class_count)
    return predictor
