"""The public layers. Each is a mutable handle on a pure module of `nn/` and on its parameters.

base          what all layers share: parameters, `trainable`, and binding to a network
dense         `Layer`
builtin       `Residual`, `LayerNorm`, `Dropout`, `Embedding` and `FourierFeatures`
custom        `Module`, the base class of users' layers
composition   checks on a sequence of layers
layout        a network's widths and layer positions, which its embeddings affect
"""
