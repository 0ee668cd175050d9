"""Builds an ONNX model, one node at a time."""

from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from polymlp.trace.graph import Shape
from polymlp.trace.program import ArraySpec
from polymlp.types import Array

_PREFIX = "polymlp/"  # Of generated names, which must differ from those of a table's columns.


class OnnxGraphBuilder:
    """Collects the parts of an ONNX graph. Its methods take and return the names of tensors.

    Attributes:
        nodes: the `NodeProto` objects, in topological order.
        initializers: the `TensorProto` of each constant.
    """

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []

    def add_node(self, operator_type: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        """Add an operator with one output, which is called `name` or else gets a unique name."""
        name = name or f"{_PREFIX}{operator_type}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator_type, inputs, [name], **attributes))
        return name

    def add_multi_output_node(
        self, operator_type: str, inputs: list[str], output_count: int, **attributes: Any
    ) -> list[str]:
        names = [f"{_PREFIX}{operator_type}{len(self.nodes)}.{i}" for i in range(output_count)]
        self.nodes.append(helper.make_node(operator_type, inputs, names, **attributes))
        return names

    def add_constant(self, value: Any, dtype: Any) -> str:
        name = f"{_PREFIX}constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add_cast(self, tensor: str, dtype: Any) -> str:
        return self.add_node("Cast", tensor, to=get_element_type(dtype))

    def add_reshape(self, tensor: str, shape: Shape, name: str = "") -> str:
        """Reshape `tensor` to `shape`, whose first axis is the samples."""
        shape_tensor = self.add_constant([-1, *shape[1:]], np.int64)
        return self.add_node("Reshape", tensor, shape_tensor, name=name)

    def add_labels(self, classes: Array, indices: str) -> Any:
        """Add the tensor "label", with the `classes` at `indices`, and return its dtype."""
        classes = _convert_classes(classes)
        self.add_node("Gather", self.add_constant(classes, classes.dtype), indices, name="label")
        return classes.dtype

    def serialize_model(
        self,
        input_specs: dict[str, ArraySpec],
        output_specs: dict[str, ArraySpec],
        opset_versions: dict[str, int],
    ) -> bytes:
        """Return the model's file. `opset_versions` has the version of each operator domain."""
        inputs = [_make_value_info(name, spec) for name, spec in input_specs.items()]
        outputs = [_make_value_info(name, spec) for name, spec in output_specs.items()]
        graph = helper.make_graph(self.nodes, "polymlp", inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid(*item) for item in opset_versions.items()]
        ir_version = helper.find_min_ir_version_for(opsets)
        model = helper.make_model(
            graph, producer_name="polymlp", opset_imports=opsets, ir_version=ir_version
        )
        return model.SerializeToString()


def get_element_type(dtype: Any) -> int:
    """Return the `TensorProto.DataType` for a NumPy dtype."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _convert_classes(classes: Array) -> Array:
    """Return `classes` with a dtype that ONNX has."""
    if classes.dtype.kind in "OUST":
        return classes.astype(str).astype(object)  # One of several targets may have numbers.
    if classes.dtype.kind not in "biuf" or classes.dtype.itemsize > 8:
        raise ValueError(
            f"ONNX has no type for labels of dtype {classes.dtype}: fit on strings or integers"
        )
    return classes.astype(classes.dtype.newbyteorder("="))


def _make_value_info(name: str, spec: ArraySpec) -> Any:
    """Return the declaration of a graph input or output, with a symbolic number of samples."""
    extents = [extent if isinstance(extent, int) else "samples" for extent in spec.shape]
    return helper.make_tensor_value_info(name, get_element_type(spec.dtype), extents)
