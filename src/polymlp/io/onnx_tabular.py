"""Exports a tabular estimator to ONNX, by tracing its encoder, its ensemble and its head."""

from collections.abc import Callable
from typing import Any

import numpy as np

from polymlp.estimators.tabular.classifier import TabularClassifier
from polymlp.estimators.tabular.encoding import ColumnEncoder
from polymlp.estimators.tabular.prediction import EnsembleOutputs, get_predictor
from polymlp.estimators.tabular.regressor import DEFAULT_QUANTILES, check_quantile_levels
from polymlp.filesystem import write_atomically
from polymlp.io.onnx_builder import OnnxGraphBuilder
from polymlp.io.onnx_levels import ML_DOMAIN, add_level_codes
from polymlp.io.onnx_lowering import lower_graph
from polymlp.trace.graph import SAMPLES
from polymlp.trace.program import ArraySpec, trace_call
from polymlp.types import Array, FilePath, Namespace

type HeadFunction = Callable[[Namespace, EnsembleOutputs], list[Array]]

_OPSET_VERSIONS = {"": 20, ML_DOMAIN: 4}  # The first to have the string operators.


def export(model: Any, path: FilePath, quantiles: Any) -> None:
    """Write the fitted tabular `model` to the ONNX file `path`. See `export_onnx`."""
    columns = get_predictor(model).encoder.columns
    if not columns:
        raise ValueError("this model cannot be exported to ONNX: it uses no column")
    builder = OnnxGraphBuilder()
    if isinstance(model, TabularClassifier):
        output_specs = _add_classifier(builder, model)
    else:
        levels = check_quantile_levels(DEFAULT_QUANTILES if quantiles is None else quantiles)
        output_specs = _add_regressor(builder, model, levels)
    input_specs = {
        str(column.name): ArraySpec((SAMPLES,), object if column.categorical_encoder else float)
        for column in columns
    }
    if invalid_names := sorted(input_specs.keys() & {"", *output_specs}):
        raise ValueError(
            f"an ONNX input needs a name that is not one of the outputs {list(output_specs)}: "
            f"rename the column {invalid_names[0]!r}, and fit again"
        )
    write_atomically(path, builder.serialize_model(input_specs, output_specs, _OPSET_VERSIONS))


def _add_classifier(builder: OnnxGraphBuilder, model: Any) -> dict[str, ArraySpec]:
    """With several targets, their probabilities are concatenated."""

    def compute_results(xp: Namespace, inputs: EnsembleOutputs) -> list[Array]:
        arguments = xp, inputs.outputs, inputs.has_known_entity
        probabilities = xp.concat(model.head_.compute_probabilities(*arguments), axis=1)
        return [probabilities, *model.head_.compute_logits(*arguments)]

    (probabilities, spec), *target_logits = _add_predictions(builder, model, compute_results)
    builder.add_node("Identity", probabilities, name="probabilities")

    target_classes = model.classes_ if isinstance(model.classes_, list) else [model.classes_]
    starts = np.cumsum([0, *map(len, target_classes[:-1])])
    target_indices = [builder.add_node("ArgMax", logits, axis=1) for logits, _ in target_logits]
    indices = builder.add_node("Concat", *target_indices, axis=1)
    indices = builder.add_node("Add", indices, builder.add_constant(starts, np.int64))
    shape = (SAMPLES, len(starts)) if len(starts) > 1 else (SAMPLES,)
    dtype = builder.add_labels(np.concat(target_classes), builder.add_reshape(indices, shape))
    return {"label": ArraySpec(shape, dtype), "probabilities": spec}


def _add_regressor(builder: OnnxGraphBuilder, model: Any, levels: Array) -> dict[str, ArraySpec]:
    def compute_results(xp: Namespace, inputs: EnsembleOutputs) -> list[Array]:
        y = model.head_.compute_predictions(xp, inputs.outputs, inputs.values)
        quantiles = model.head_.compute_quantiles(xp, *inputs, tuple(levels.ravel().tolist()))
        quantiles = quantiles if levels.ndim else quantiles[..., 0]
        return [y, quantiles] if y.shape[1] > 1 else [y[:, 0], quantiles[:, 0]]

    results = _add_predictions(builder, model, compute_results)
    return {
        builder.add_node("Identity", tensor, name=name): spec
        for name, (tensor, spec) in zip(("output", "quantiles"), results)
    }


def _add_predictions(
    builder: OnnxGraphBuilder, model: Any, compute_results: HeadFunction
) -> list[tuple[str, ArraySpec]]:
    """Add the graph from the input columns to each result, and return its tensor and type."""
    predictor = get_predictor(model)
    columns, parameters = predictor.encoder.columns, predictor.ensemble.transposed_parameters

    def predict(xp: Namespace, arrays: list[Array]) -> list[Array]:
        outputs, has_known_entity = predictor.trace_outputs(xp, arrays)
        values = {column.name: arrays[-1][:, index] for index, column in enumerate(columns)}
        return compute_results(xp, EnsembleOutputs(outputs, values, has_known_entity))

    X = builder.add_node("Concat", *(_add_values(builder, column) for column in columns), axis=1)
    traced_graph = trace_call(predict, [*parameters, np.empty((1, len(columns)))], has_batch=True)
    tensors = lower_graph(builder, traced_graph.nodes, parameters, X)
    return [
        (builder.add_reshape(tensor, spec.shape), spec)
        for tensor, spec in zip(tensors, traced_graph.outputs)
    ]


def _add_values(builder: OnnxGraphBuilder, column: ColumnEncoder) -> str:
    """Return the result of `column.parse`, in float64 with shape (samples, 1)."""
    values = str(column.name)
    if column.categorical_encoder:
        codes = add_level_codes(builder, values, column.categorical_encoder)
        values = builder.add_cast(codes, np.float64)
    return builder.add_reshape(values, (SAMPLES, 1))
