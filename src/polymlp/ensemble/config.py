"""The hyperparameters of an ensemble. docs/tables.md explains them."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from polymlp.activations import Activation, ReLU
from polymlp.types import Array

_MAX_ROWS_FOR_ALL_EPOCHS = 6000
_TARGET_FOLD_ROWS = 4000  # Longer tables get more folds, so that evaluation stays cheap.
_MIN_ROWS_FOR_DOUBLE_BATCH = 12_000
_MAX_EFFORT_FOR_MEMBERS_ONLY = 4
_MIN_GROUPS_FOR_PARTIAL_VALIDATION = 32  # Half of fewer groups would be a biased sample.
_WARMUP_STEPS = 30


class MemberKind(NamedTuple):
    """The hyperparameters that differ between members. All kinds run the same compiled step."""

    basis: Literal["ramps", "rank waves", "value waves"]
    """Piecewise-linear functions of the ranks, or periodic ones of the ranks or scaled values."""
    frequency: float
    """The initial slope of the ramps, or the standard deviation of the initial frequencies."""
    learning_rate: float
    weight_decay: float
    dropout: float


# A higher effort uses more of them.
_KINDS = (
    MemberKind("ramps", frequency=3, learning_rate=0.08, weight_decay=0.005, dropout=0),
    MemberKind("rank waves", frequency=1, learning_rate=0.03, weight_decay=0.03, dropout=0.1),
    MemberKind("value waves", frequency=0.03, learning_rate=0.015, weight_decay=0.2, dropout=0.3),
    MemberKind("ramps", frequency=8, learning_rate=0.06, weight_decay=0.04, dropout=0.15),
    MemberKind("value waves", frequency=0.3, learning_rate=0.04, weight_decay=0.04, dropout=0.15),
    MemberKind("rank waves", frequency=2.5, learning_rate=0.05, weight_decay=0.06, dropout=0.15),
    MemberKind("ramps", frequency=16, learning_rate=0.03, weight_decay=0.1, dropout=0.25),
    MemberKind("rank waves", frequency=0.4, learning_rate=0.06, weight_decay=0.01, dropout=0.03),
)


@dataclass(frozen=True)
class EnsembleConfig:
    """The held-out rows determine the weight of each kind of member."""

    kinds: tuple[MemberKind, ...] = _KINDS
    kind_count: int = 4
    """The first this many of `kinds` are used."""
    members_per_kind: int = 4
    fold_count: int = 8
    hidden_sizes: tuple[int, ...] = (96, 64, 64)
    activation: Activation = ReLU()  # noqa: RUF009
    channel_count: int = 2
    basis_count: int = 8
    epochs: float = 80
    min_step_count: float = 1600
    batch_size: int = 64

    @property
    def member_count(self) -> int:
        return self.members_per_kind * self.kind_count

    def scale_for_dataset(
        self, row_count: int, group_count: int, effort: float, split_count: int = 1
    ) -> EnsembleConfig:
        """Return the configuration for this many rows, groups and splits, at this `effort`."""
        # Just above the default, more and unlike members gain more than longer training does.
        member_factor = math.sqrt(effort * min(max(effort, 1), _MAX_EFFORT_FOR_MEMBERS_ONLY))
        kind_count = min(max(round(self.kind_count * math.sqrt(effort)), 2), len(self.kinds))
        members_per_kind = max(1, round(member_factor * self.member_count / kind_count))
        duration_factor = effort * self.member_count / (kind_count * members_per_kind)
        long_table_factor = min(1, (_MAX_ROWS_FOR_ALL_EPOCHS / row_count) ** 0.5)
        # A second split holds out about half as many rows again, so the folds are smaller.
        fold_count = max(self.fold_count * (1 + split_count) // 2, row_count // _TARGET_FOLD_ROWS)
        if group_count < _MIN_GROUPS_FOR_PARTIAL_VALIDATION:
            fold_count = self.members_per_kind
        return replace(
            self,
            kind_count=kind_count,
            members_per_kind=members_per_kind,
            fold_count=max(fold_count, members_per_kind),
            epochs=self.epochs * duration_factor * long_table_factor,
            min_step_count=self.min_step_count * duration_factor,
            batch_size=self.batch_size * (2 if row_count >= _MIN_ROWS_FOR_DOUBLE_BATCH else 1),
        )

    def count_steps(self, row_count: int) -> int:
        """Return the number of steps of a member that does not stop early."""
        return math.ceil(max(self.min_step_count, self.epochs * row_count / self.batch_size))

    @staticmethod
    def compute_schedule(t: Array, step_count: int) -> tuple[Array, Array]:
        """Return the factors on the learning rate, and on dropout and weight decay, at steps t.

        A noisy table stops early, while those two are strong. Others continue as they fall to 0.
        """
        return np.minimum(t / _WARMUP_STEPS, 1), (1 - t / step_count) ** 2
