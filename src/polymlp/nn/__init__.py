"""Modules: the pure functions over named parameters that models are composed of.

module         the `PureModule` base class, and the description of a parameter
dense          a = f(W @ x + b)
embedding      a table lookup
normalization  layer normalization
dropout        random masking during training
embedding      a table lookup
fourier        sines and cosines of a random projection
custom         a user's layer, with automatic derivatives
containers     modules composed of other modules
initializers   initial weights
"""
