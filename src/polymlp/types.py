"""Type aliases that all modules share."""

import os
from typing import Any

type Array = Any
"""An array of any library that implements the array API standard."""

type Namespace = Any
"""The array API namespace of such a library, named `xp` by convention."""

type Scalars = dict[str, Any]
"""Scalars by name. Use them only as operands, because a compiling backend passes 0-d arrays."""

type FilePath = str | os.PathLike[str]
