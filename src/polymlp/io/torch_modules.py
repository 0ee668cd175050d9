"""The PyTorch modules that `to_torch` needs and `torch.nn` lacks. Samples are rows."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn


class Sine(nn.Module):  # type: ignore[misc]
    def forward(self, z: Any) -> Any:
        return torch.sin(z)


class Exp(nn.Module):  # type: ignore[misc]
    def forward(self, z: Any) -> Any:
        return torch.exp(z)


class Sort(nn.Module):  # type: ignore[misc]
    def forward(self, z: Any) -> Any:
        return torch.sort(z, dim=-1, stable=True).values


class Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, layers: Any) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, x: Any) -> Any:
        return x + self.layers(x)


class FourierFeatures(nn.Module):  # type: ignore[misc]
    def __init__(self, B: Any, scale: float) -> None:
        super().__init__()
        self.register_buffer("B", B)
        self.scale = scale

    def forward(self, x: Any) -> Any:
        θ = math.tau * (x @ self.B.mT)
        return torch.cat([torch.sin(θ), torch.cos(θ)], dim=-1)


class ColumnEmbeddings(nn.Module):  # type: ignore[misc]
    """Replaces each column in `tables`, an integer code, with the output of its `nn.Embedding`."""

    def __init__(self, tables: Mapping[int, Any]) -> None:
        super().__init__()
        self.tables = nn.ModuleDict({str(column): table for column, table in tables.items()})

    def forward(self, x: Any) -> Any:
        parts: list[Any] = []
        start = 0
        for column in sorted(map(int, self.tables)):
            codes = x[..., column]
            levels = torch.where(codes == codes.floor(), codes, -1).long()  # −1 raises an error.
            parts += x[..., start:column], self.tables[str(column)](levels)
            start = column + 1
        return torch.cat([*parts, x[..., start:]], dim=-1)
