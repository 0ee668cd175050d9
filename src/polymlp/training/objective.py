"""Objectives: from a batch to the loss and its gradients."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from polymlp.activations import Activation, is_builtin_activation
from polymlp.losses import Loss
from polymlp.nn.module import Context, NamedArrays, PureModule
from polymlp.runtime.program_cache import is_builtin
from polymlp.steps import compute_input_nan_flags, to_columns
from polymlp.training.history import Scores
from polymlp.training.metrics import Metric
from polymlp.types import Array, Namespace


@dataclass(frozen=True)
class Objective(ABC):
    """A loss on a module's logits. The output activation is part of it, for numerical stability."""

    output_activation: Activation
    loss: Loss

    @property
    def is_immutable(self) -> bool:
        return is_builtin_activation(self.output_activation) and is_builtin(self.loss)

    @abstractmethod
    def compute_gradients(
        self,
        xp: Namespace,
        module: PureModule,
        parameters: NamedArrays,
        batch: list[Array],
        context: Context,
    ) -> tuple[list[Array], NamedArrays]:
        """Return the step's outputs, and the gradients of the batch's mean loss."""


@dataclass(frozen=True)
class SupervisedObjective(Objective):
    """The weighted mean loss of a batch [X, y] or [X, y, sample_weight].

    The scalar "1/n" is 1 over the number of samples in the batch, on all ranks together. If there
    is a scalar "sample_count", the rows after that many are padding.
    """

    metrics: tuple[Metric, ...] = ()

    @property
    def is_immutable(self) -> bool:
        return super().is_immutable and all(is_builtin(m.function) for m in self.metrics)

    def compute_gradients(
        self,
        xp: Namespace,
        module: PureModule,
        parameters: NamedArrays,
        batch: list[Array],
        context: Context,
    ) -> tuple[list[Array], NamedArrays]:
        """The outputs are those of `compute_outputs`."""
        X, *targets = batch
        dtype = next(iter(parameters.values())).dtype
        x = to_columns(xp, X, dtype)
        z, saved = module.forward(xp, parameters, x, context)
        outputs, δ = self.compute_outputs(xp, context, z, *targets)
        if not module.reveals_nonfinite_input:
            outputs[0] = outputs[0] + compute_input_nan_flags(xp, x, saved)
        if "sample_count" in context.scalars:
            indices = xp.arange(z.shape[1], dtype=xp.int32, device=context.device)
            is_sample = indices < context.scalars["sample_count"]
            outputs = [xp.where(is_sample, output, 0.0) for output in outputs]
            δ = xp.where(is_sample, δ, 0.0)
        _, gradients = module.backward(xp, parameters, saved, δ * context.scalars["1/n"], False)
        return outputs, gradients

    def compute_outputs(
        self, xp: Namespace, context: Context, z: Array, y: Array, weights: Array | None = None
    ) -> tuple[list[Array], Array]:
        """Return each sample's weighted loss and metrics, and δ = ∂L/∂z for the logits z."""
        if y.ndim == 1:  # Class labels become one-hot columns.
            classes = xp.arange(z.shape[0], dtype=xp.int32, device=context.device)
            y = xp.astype(classes[:, None] == xp.astype(y, xp.int32, copy=False), z.dtype)
        else:
            y = to_columns(xp, y, z.dtype)
            if y.shape[0] != z.shape[0]:  # Several quantiles of one target.
                y = xp.broadcast_to(y, z.shape)
        losses, δ = self.loss.value_and_delta(xp, self.output_activation, z, y)
        if losses.shape != z.shape[1:] or δ.shape != z.shape:
            raise ValueError(
                f"{type(self.loss).__name__} must return one loss per sample and a derivative with "
                f"the outputs' shape, {z.shape}; it returned {losses.shape} and {δ.shape}"
            )
        metric_values = [self._compute_metric(xp, metric, z, y) for metric in self.metrics]
        if weights is None:
            return [losses, *metric_values], δ
        # A row of weight 0 is excluded even if its metric is not finite.
        metric_values = [xp.where(weights > 0, values * weights, 0.0) for values in metric_values]
        return [losses * weights, *metric_values], δ * weights

    def make_scores(self, totals: Sequence[float], row_count: float) -> Scores:
        """Return the means of the outputs, from their `totals` over `row_count` rows."""
        metrics = {}
        if self.metrics:  # A short epoch would notice even an empty comprehension.
            metrics = {m.name: total / row_count for m, total in zip(self.metrics, totals[1:])}
        return Scores(totals[0] / row_count, metrics)

    def _compute_metric(self, xp: Namespace, metric: Metric, z: Array, y: Array) -> Array:
        values = metric.function(xp, self.output_activation(xp, z), y)
        if (shape := getattr(values, "shape", ())) != z.shape[1:]:
            raise ValueError(
                f"the metric {metric.name!r} must return one value per sample, with shape "
                f"{tuple(z.shape[1:])}, not {tuple(shape)}: reduce over axis 0, the outputs"
            )
        return xp.astype(values, z.dtype, copy=False)
