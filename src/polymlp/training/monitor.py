"""An epoch's training and validation scores, and the divergence check."""

import math
from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np

from polymlp.data.dataset import Dataset
from polymlp.errors import DivergenceError
from polymlp.model import Model
from polymlp.programs import Program
from polymlp.steps import compile_for_dataset
from polymlp.training.batch_sources import BatchSource
from polymlp.training.distributed import Communicator, sum_over_ranks
from polymlp.training.history import Scores
from polymlp.training.objective import SupervisedObjective
from polymlp.training.steps import EvaluateStep
from polymlp.types import Array

# Relative to the first epoch's loss. In float64, overflow can be hundreds of epochs away.
_DIVERGENCE_LOSS_RATIO = 1e6


class Evaluator:
    """Computes a model's loss and metrics without training. Use one for each kind of dataset."""

    def __init__(self, model: Model, objective: SupervisedObjective) -> None:
        self._model, self._objective = model, objective
        self._program: Program | None = None

    def iter_outputs(
        self, data: Dataset, parameters: list[Array], replica_count: int | None = None
    ) -> Iterator[list[Array]]:
        """Yield the weighted loss and metrics of each row of `data`, in chunks on the device.

        With a `replica_count`, the parameters and the outputs have a replica axis.
        """
        model = self._model
        if self._program is None:
            step = model.make_step(EvaluateStep, self._objective)
            self._program = compile_for_dataset(step, data, bool(replica_count))
        batch_size = data.get_inference_batch_size(model.sizes, replica_count or 1)
        for batches in data.iter_batches(batch_size):
            batches.replica_count = replica_count
            _, outputs = self._program(parameters, batches)
            yield outputs

    def discard_program(self) -> None:
        self._program = None


class LossMonitor:
    """Turns the sums that a program returns into mean losses and metrics over all ranks.

    Args:
        learning_rate: for the error message, if the optimizer has one.
        validation: this rank's validation rows, if it has any.
        has_validation: whether any rank has.
    """

    def __init__(
        self,
        model: Model,
        objective: SupervisedObjective,
        learning_rate: float | None,
        source: BatchSource,
        validation: Dataset | None,
        has_validation: bool,
        communicator: Communicator,
    ) -> None:
        self._model, self._learning_rate = model, learning_rate
        self._source, self._validation, self._communicator = source, validation, communicator
        self.has_validation = has_validation
        self.evaluator = Evaluator(model, objective)
        self._objective, self._output_count = objective, 1 + len(objective.metrics)
        self._max_loss = 0.0

    def check_epochs(
        self,
        parameters: list[Array],
        moments: list[Array],
        output_sums: list[Array],
        row_count: int,
        includes_validation: bool,
    ) -> tuple[list[Scores], Scores | None]:
        """Return each epoch's training scores, and the last validation scores. Raise on divergence.

        Args:
            parameters, moments: the state after the epochs.
            output_sums: for each program call and each of its outputs, the sum over each epoch.
            row_count: this rank's rows per epoch.
        """
        backend, xp = self._model.backend, self._model.backend.xp
        output_count, epoch_count = self._output_count, output_sums[0].shape[0]
        validation_sums = self._compute_validation_sums(parameters) if includes_validation else []
        # Finite only if every element is. For views, summing by column is fastest.
        checksum = xp.sum(
            xp.concat([xp.sum(array, axis=0) for array in parameters + moments], axis=None)
        )
        scalar_sums = xp.stack([checksum, *validation_sums])
        # The only synchronization with the device in an epoch.
        checksum, *sums = backend.to_numpy(xp.concat([scalar_sums, *output_sums])).tolist()
        local_validation_totals = _sum_over_calls(sums[: len(validation_sums)], output_count)
        local_totals = _sum_over_calls(sums[len(validation_sums) :], output_count * epoch_count)
        local_losses = local_totals[:epoch_count]

        checksum, total_row_count, validation_row_count, *totals = sum_over_ranks(
            self._communicator,
            checksum + local_validation_totals[0] + sum(local_losses),  # A metric may be NaN.
            row_count,
            self._validation.row_count if validation_sums and self._validation else 0,
            *local_validation_totals,
            *local_totals,
        )
        validation_totals, totals = totals[:output_count], totals[output_count:]
        scores = [
            self._objective.make_scores(totals[epoch::epoch_count], total_row_count)
            for epoch in range(epoch_count)
        ]
        if not (self.are_losses_bounded(scores) and math.isfinite(checksum)):
            self.raise_divergence()
        self._source.check_epoch(parameters, local_losses[-1] / max(row_count, 1))
        if not validation_row_count:
            return scores, None
        return scores, self._objective.make_scores(validation_totals, validation_row_count)

    def are_losses_bounded(self, scores: Sequence[Scores]) -> bool:
        """Return whether no loss is NaN or far above the first one that this monitor was given."""
        if not self._max_loss:
            reference_loss = max(scores[0].loss, 1)
            if _DIVERGENCE_LOSS_RATIO**2 < reference_loss < math.inf:  # It may have diverged too.
                initial_loss = max(self._compute_current_loss(), 1)
                reference_loss = min(reference_loss, _DIVERGENCE_LOSS_RATIO * initial_loss)
            self._max_loss = _DIVERGENCE_LOSS_RATIO * reference_loss
        losses = [loss for loss, _ in scores]
        return all(map(math.isfinite, losses)) and max(losses) <= self._max_loss

    def _compute_current_loss(self) -> float:
        """Return the model's mean training loss. It is infinite for a stream, which is not kept."""
        model, data = self._model, self._source.data
        total, row_count = math.inf, 1
        if data is not None:
            calls = Evaluator(model, self._objective).iter_outputs(data, model.get_parameters())
            total = sum(float(model.backend.xp.sum(losses)) for losses, *_ in calls)
            row_count = data.row_count
        total, total_row_count = sum_over_ranks(self._communicator, total, row_count)
        return total / total_row_count

    def check_validation(self, parameters: list[Array]) -> Scores | None:
        """Return the validation scores, or None without such data. Raise on divergence."""
        if not self.has_validation:
            return None
        scores = self.compute_validation_scores(parameters)
        if not math.isfinite(scores.loss):
            self.raise_divergence()
        return scores

    def compute_validation_scores(self, parameters: list[Array]) -> Scores:
        with np.errstate(all="ignore"):
            sums = list(map(float, self._compute_validation_sums(parameters)))
        row_count = self._validation.row_count if self._validation else 0
        local_totals = _sum_over_calls(sums, self._output_count)
        total_row_count, *totals = sum_over_ranks(self._communicator, row_count, *local_totals)
        return self._objective.make_scores(totals, total_row_count)

    def _compute_validation_sums(self, parameters: list[Array]) -> list[Array]:
        """Return the sum of each output, for each program call in turn."""
        if self._validation is None:
            return []
        calls = self.evaluator.iter_outputs(self._validation, parameters)
        return [self._model.backend.xp.sum(output) for outputs in calls for output in outputs]

    def raise_divergence(self) -> None:
        """Raise the cause of a non-finite result: bad data, an edited parameter, or divergence."""
        self._source.check_finite()
        if self._validation:
            self._validation.check_finite()
        self._model.check_parameters_finite()
        self._communicator.all_gather(None)  # Another rank's data may be the cause.
        remedy = "Scale"
        if self._learning_rate is not None:
            remedy = f"Lower the learning rate (now {self._learning_rate:g}), or scale"
        raise DivergenceError(
            f"training diverged in the network's epoch {self._model.training_state.epoch_count + 1}"
            ": the loss or the weights grew without bound. The last good weights are kept. "
            f"{remedy} X and y to about 1"
        )


def _sum_over_calls(sums: Sequence[float], count_per_call: int) -> list[float]:
    calls = batched(sums, count_per_call, strict=True)
    return list(map(sum, zip([0.0] * count_per_call, *calls)))
