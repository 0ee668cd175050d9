"""Encoded rows, as the ensemble reads them."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from polymlp.data.lazy import GeneratedRows
from polymlp.data.tables import ColumnName
from polymlp.types import Array, Namespace

type Sources = tuple[ColumnName, ...]
"""The input column of a feature, or the columns of a pair or of an entity's key."""


class FeatureLayout(NamedTuple):
    """The features of a fitted model. The last four fields have an entry for each indicator."""

    numerical_sources: list[Sources]
    indicator_sources: list[Sources]
    code_indices: Array
    """The index among `Features.codes` of the code that an indicator tests."""
    levels: Array
    """The value of that code for which it is set."""
    means: Array
    """The fraction of the training rows in which it is set."""

    def make_blocks(self, xp: Namespace, scaled: Array, ranks: Array, codes: Array) -> list[Array]:
        """Return the blocks of `Features.select_blocks`, for these arrays. This can be traced."""
        blocks = [scaled, ranks] if self.numerical_sources else []
        return [*blocks, self.expand_indicators(xp, codes)] if self.indicator_sources else blocks

    def make_column_masks(self, names: list[ColumnName]) -> list[Array]:
        """For each block of `make_blocks`, return which features each of `names` affects.

        A mask has shape (names, features).
        """
        indices = {name: index for index, name in enumerate(names)}

        def make_mask(feature_sources: list[Sources]) -> Array:
            mask = np.zeros((len(names), len(feature_sources)), bool)
            for feature, sources in enumerate(feature_sources):
                mask[[indices[name] for name in sources], feature] = True
            return mask

        numerical, indicators = self.numerical_sources, self.indicator_sources
        return [make_mask(block) for block in (numerical, numerical, indicators) if block]

    def expand_indicators(self, xp: Namespace, codes: Array) -> Array:
        """From `codes`, (rows, codes), return the indicators, (rows, indicators), in float32.

        They are centered, so that the zeros of a rare or new level, whose code is −1, are the mean.
        """
        codes = xp.take(codes, self.code_indices, axis=1)
        is_set, is_known = codes == self.levels, codes >= 0
        return is_set - is_known * self.means


@dataclass
class Features:
    """Numerical and indicator features. Each array has one row per sample."""

    layout: FeatureLayout
    scaled: Array
    ranks: Array
    codes: Array
    """These stand for the indicators: one byte per column, instead of up to hundreds."""
    has_known_entity: Array
    """Whether the row is of an entity from training."""

    @property
    def n_rows(self) -> int:
        return len(self.has_known_entity)

    @property
    def widths(self) -> tuple[int, int]:
        """The numbers of numerical and of indicator features."""
        return len(self.layout.numerical_sources), len(self.layout.indicator_sources)

    def select_blocks(self, rows: Array) -> list[GeneratedRows]:
        """Return the scaled values, the ranks and the indicators, omitting empty blocks."""
        numerical_count, indicator_count = self.widths
        blocks = [
            GeneratedRows(partial(self.scaled.take, axis=0), rows, numerical_count),
            GeneratedRows(partial(self.ranks.take, axis=0), rows, numerical_count),
            GeneratedRows(self._expand_indicators, rows, indicator_count),
        ]
        # A format 1 model may use no column, and then has one input that is always 0.
        zeros = GeneratedRows(lambda indices: np.zeros((len(indices), 1)), rows, 1)
        return [block for block in blocks if block.width] or [zeros]

    def _expand_indicators(self, rows: Array) -> Array:
        return self.layout.expand_indicators(np, self.codes.take(rows, axis=0))
