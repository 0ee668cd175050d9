"""Saving, loading and export.

api          the public functions
container    the safetensors file, with its format version and checksum
limits       bounds on the time and memory that loading a file can take
schema/      the keys that each class has in a file, and migrations from earlier formats
serializer   conversion between a model and a JSON document with tensors
onnx         ONNX export of the traced graph; `onnx_lowering` converts its nodes
onnx_tabular the same for tabular estimators; `onnx_levels` matches category strings
onnx_builder the nodes, constants and file of an ONNX model
pytorch      conversion to and from `torch.nn.Sequential`; `torch_estimators` adds the scaling
"""
