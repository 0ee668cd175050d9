"""What differs between the members of an ensemble."""

from typing import NamedTuple

import numpy as np

from polymlp.ensemble.config import EnsembleConfig, MemberKind


class Member(NamedTuple):
    number: int
    """Its index among all the members, including those that have stopped."""
    kind_index: int
    kind: MemberKind
    fold: int
    """The fold that it holds out."""
    rng: np.random.Generator
    """For its weights, row order and dropout, which thus do not depend on the other members."""


def make_members(config: EnsembleConfig, rng: np.random.Generator) -> list[Member]:
    """Each fold is held out by one member of every kind, as far as the members go."""
    members = []
    for number, member_rng in enumerate(rng.spawn(config.member_count)):
        replicate, kind_index = divmod(number, config.kind_count)
        fold = replicate % config.fold_count
        members.append(Member(number, kind_index, config.kinds[kind_index], fold, member_rng))
    return members
