"""Exports a network or an MLP estimator to ONNX, by tracing the formulas of its prediction."""

from typing import Any

import numpy as np

from polymlp.estimators.mlp.base import BaseMLP
from polymlp.estimators.mlp.prediction import get_predictor
from polymlp.filesystem import write_atomically
from polymlp.io.onnx_builder import OnnxGraphBuilder
from polymlp.io.onnx_lowering import lower_graph
from polymlp.network import Network, get_model
from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.steps import PredictStep
from polymlp.trace.graph import SAMPLES, UntraceableError
from polymlp.trace.program import ArraySpec, trace_call
from polymlp.types import Array, FilePath, Namespace

_OPSET_VERSIONS = {"": 18}
_INPUT_NAME = "X"


def export(model: Any, path: FilePath) -> None:
    """Write `model`, a `Network` or a fitted MLP estimator, to the ONNX file `path`."""
    if not isinstance(model, Network | BaseMLP):
        raise ValueError(
            f"export_onnx takes a Network or a polymlp estimator, not a {type(model).__name__}"
        )
    predictor = None if isinstance(model, Network) else get_predictor(model)
    net: Network = predictor.network if predictor else model
    parameters = [net.backend.to_numpy(array) for array in get_model(net).get_parameters()]
    predict_step = get_model(net).make_predict_step(PredictStep)
    host = NumpyBackend()

    def compute_outputs(xp: Namespace, arrays: list[Array]) -> list[Array]:
        *state, X = arrays
        X = predictor.preprocess(host, X) if predictor else X
        (*_, logits), _, _ = predict_step.compute_outputs(xp, state, X)
        y = predict_step.output_activation(xp, logits).mT
        y = xp.astype(y, net.dtype)  # A user's activation can return another dtype.
        return [predictor.postprocess(host, y) if predictor else y, logits.mT]

    example_input = np.empty((1, get_model(net).sizes[0]), net.dtype)
    builder = OnnxGraphBuilder()
    try:
        # Unlike a step, a call keeps the dtypes of its outputs: large targets need float64.
        traced_graph = trace_call(compute_outputs, [*parameters, example_input], has_batch=True)
        predictions, logits = lower_graph(builder, traced_graph.nodes, parameters, _INPUT_NAME)
    except (UntraceableError, AttributeError) as error:
        raise ValueError(f"this model cannot be exported to ONNX: it uses {error}") from error

    (input_spec,) = traced_graph.signature.batch
    predictions_spec, logits_spec = traced_graph.outputs
    is_classifier = hasattr(model, "classes_")
    predictions_name = "probabilities" if is_classifier else "output"
    builder.add_reshape(predictions, predictions_spec.shape, predictions_name)
    output_specs = {predictions_name: predictions_spec}
    if is_classifier:
        logits = builder.add_reshape(logits, logits_spec.shape, "logits")
        label_spec = _add_labels(builder, model, logits, logits_spec)
        output_specs = {"label": label_spec, **output_specs}
    input_specs = {_INPUT_NAME: input_spec}
    write_atomically(path, builder.serialize_model(input_specs, output_specs, _OPSET_VERSIONS))


def _add_labels(
    builder: OnnxGraphBuilder, model: Any, logits: str, logits_spec: ArraySpec
) -> ArraySpec:
    """Add the tensor "label", and return its shape and dtype.

    Labels are selected by logit, as in `predict`: distinct logits can round to one probability.
    """
    if model.out_activation_ == "softmax":
        indices = builder.add_node("ArgMax", logits, axis=1, keepdims=0)
    else:
        zero = builder.add_constant(0, logits_spec.dtype)
        is_positive = builder.add_node("Greater", logits, zero)
        indices = builder.add_cast(is_positive, np.int64)
        if model.n_outputs_ > 1:  # Multilabel.
            builder.add_node("Identity", indices, name="label")
            return ArraySpec(logits_spec.shape, np.int64)
        indices = builder.add_reshape(indices, (SAMPLES,))
    classes = model.host_classes_
    if len(classes) == 1:  # The logit can be positive although there is no second class.
        classes = classes.repeat(2)
    return ArraySpec((SAMPLES,), builder.add_labels(classes, indices))
