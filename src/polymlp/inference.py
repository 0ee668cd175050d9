"""The prediction path: one compiled call if the input allows it, and otherwise a batched program.

Both run the same `PredictStep`. The compiled call does no validation: it declines any input that
is unusual or gives a non-finite result, and the batched mode then reports the error.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from polymlp.data.dataset import Dataset
from polymlp.data.validation import get_namespace, match_input_type, try_as_ndarray
from polymlp.model import Model
from polymlp.programs import Program
from polymlp.runtime.program_cache import CallCache
from polymlp.sparse import SparseRows, exceeds_density_threshold, is_sparse, select_active_columns
from polymlp.steps import PredictStep, compile_for_dataset
from polymlp.types import Array, Namespace, Scalars

type Wrapper = Callable[[Callable[[Array], list[Array]], Array], list[Array]]
"""`wrapper(predict, X)` may preprocess X and postprocess the results. It must be traceable."""


def run_inference(model: Model, step_type: type[PredictStep], X: Any) -> list[Array]:
    """Return the results of a step of `step_type` for X, with shape (samples, inputs)."""
    return try_compiled_call(model, step_type, X, model.calls) or _infer_in_batches(
        model, step_type, X
    )


def try_compiled_call(
    model: Model,
    step_type: type[PredictStep],
    X: Any,
    calls: CallCache,
    min_call_count: int = 1,
    wrapper: Wrapper = lambda predict, X: predict(X),
) -> list[Array] | None:
    """Predict with one compiled function that reads X and the parameters in place.

    Returns None if X is unsuitable, a result is not finite, or `calls` has had fewer than
    `min_call_count` requests for this kind of input.
    """
    parameters = model.get_parameters()
    if is_sparse_input := type(X) is SparseRows:
        can_be_sparse = model.backend.compiles_sparse and model.takes_sparse_rows
        if not can_be_sparse or exceeds_density_threshold(X.matrix):
            return None
        parameters[0], rows = select_active_columns(parameters[0], X)
    else:
        if (X := try_as_ndarray(X)) is None or not X.size:
            return None
        rows = X = X[None] if X.ndim == 1 else X
    # A compiled call takes row-major arrays, so a column-major first W is passed transposed.
    W = parameters[0]
    if is_column_major := is_sparse_input or (
        type(W) is np.ndarray and W.flags.fnc and W.ndim == 2
    ):
        parameters[0] = W.T
    key = step_type, is_sparse_input, is_column_major, rows.shape[1:], X.dtype
    if (call := calls.get(key)) is None:
        step = model.make_predict_step(step_type)
        if X.shape[1:] != (model.sizes[0],) or not step.is_immutable:
            return None
        formula = partial(_compute_results, step, wrapper, is_column_major)
        call = calls.get_or_compile(
            key, min_call_count, model.backend, formula, [*parameters, rows], has_dynamic_batch=True
        )
    return call(*parameters, rows) if call else None


def _compute_results(
    step: PredictStep, wrapper: Wrapper, is_column_major: bool, xp: Namespace, arrays: list[Array]
) -> list[Array]:
    W, *other_parameters, rows = arrays
    parameters = [W.mT if is_column_major else W, *other_parameters]

    def predict(X: Array) -> list[Array]:
        _, outputs = step(xp, parameters, [X], {})
        return outputs[:-1]  # A compiled call checks its results, so it needs no NaN flags.

    return wrapper(predict, rows)


def _infer_in_batches(model: Model, step_type: type[PredictStep], X: Any) -> list[Array]:
    backend = model.backend
    with backend.current():
        rows = model.check_features("X", X)
        if is_sparse(X) and (results := try_compiled_call(model, step_type, rows, model.calls)):
            return results
        data = model.wrap_arrays({"X": rows})
        program = compile_for_dataset(model.make_predict_step(step_type), data)
        return run_batches(model, program, data, X, {})


def run_batches(
    model: Model, program: Program, data: Dataset, X: Any, scalars: Scalars
) -> list[Array]:
    """Run a `PredictStep`'s program on `data`, and return its results in the array type of X."""
    backend, parameters = model.backend, model.get_parameters()
    result_chunks = []
    for batches in data.iter_batches(data.get_inference_batch_size(model.sizes)):
        batches.scalars = scalars
        _, (*results, nan_flags) = program(parameters, batches)
        if float(backend.xp.sum(nan_flags)):
            data.check_finite()
            model.check_parameters_finite()
            raise OverflowError(f"the outputs overflow {model.dtype}: scale X to about 1")
        result_chunks.append([match_input_type(backend, X, result) for result in results])
    if len(result_chunks) == 1:
        return result_chunks[0]
    return [get_namespace(chunks[0]).concat(chunks) for chunks in zip(*result_chunks)]
