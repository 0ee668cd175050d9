"""Inverted dropout, with masks from a counter hash."""

from dataclasses import dataclass

from polymlp.nn.module import Context, NamedArrays, PureModule
from polymlp.randomness import compute_dropout_threshold, compute_keep_mask
from polymlp.types import Array, Namespace, Scalars


@dataclass(frozen=True)
class Dropout(PureModule):
    """Zeroes random units during training, and scales the others to preserve the mean.

    The rate and the random key are per-step scalars, so changing them needs no new program.
    """

    name: str
    """The prefix of this module's scalars."""

    @property
    def key_name(self) -> str:
        return f"{self.name}.key"

    def make_scalars(self, rate: Array, key: Array) -> Scalars:
        """Return the scalars for a dropout `rate` and an int32 `key`, or arrays of them by step."""
        return {
            self.key_name: key,
            f"{self.name}.threshold": compute_dropout_threshold(rate),
            f"{self.name}.scale": 1 / (1 - rate),
        }

    def forward(
        self, xp: Namespace, parameters: NamedArrays, x: Array, context: Context
    ) -> tuple[Array, Array | None]:
        if not context.is_training:
            return x, None
        key = context.scalars[self.key_name]
        threshold = context.scalars[f"{self.name}.threshold"]
        is_kept = compute_keep_mask(xp, context.device, x.shape[-2:], key, threshold)
        mask = xp.astype(is_kept, x.dtype) * context.scalars[f"{self.name}.scale"]
        return x * mask, mask

    def backward(
        self,
        xp: Namespace,
        parameters: NamedArrays,
        saved: Array | None,
        g: Array,
        needs_input_gradient: bool,
    ) -> tuple[Array | None, NamedArrays]:
        mask = saved
        return g if mask is None else g * mask, {}
