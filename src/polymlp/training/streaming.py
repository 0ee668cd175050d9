"""The batch source for chunks. Without MPI, reading overlaps with training."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from threading import Event

import numpy as np

from polymlp.data.chunks import ChunkReader
from polymlp.data.dataset import Dataset
from polymlp.data.stream_sample import StreamSample, require_representative_loss
from polymlp.losses import Loss
from polymlp.model import ARGUMENT_NAMES, Model
from polymlp.state import TrainingState
from polymlp.training.batch_layout import BatchLayout, LocalLayout
from polymlp.training.batch_sources import BatchSource, RunCall, get_shuffle_key
from polymlp.training.monitor import Evaluator
from polymlp.training.objective import SupervisedObjective
from polymlp.types import Array

# Chunks are joined into a shuffle buffer until it reaches either size.
_SHUFFLE_BUFFER_ROWS, _SHUFFLE_BUFFER_BYTES = 2**16, 2**24


class StreamSource(BatchSource):
    """Shuffles the rows within each buffer, and rejects an epoch whose chunks were sorted by y.

    Args:
        placeholder: one row that is never trained on, for an MPI rank without rows.
    """

    def __init__(
        self,
        model: Model,
        reader: ChunkReader,
        layout: BatchLayout,
        shuffle: bool,
        loss: Loss,
        placeholder: list[Array] | None = None,
    ) -> None:
        self._backend, self._dtype = model.backend, model.dtype
        self._reader, self._layout, self._shuffle = reader, layout, shuffle
        self._model, self._loss, self._placeholder = model, loss, placeholder
        self._sample, self._buffer_count = StreamSample(), 0

    def run_epochs(self, state: TrainingState, epoch_count: int, run_call: RunCall) -> int:
        shuffle_key = get_shuffle_key(state) if self._shuffle else None
        self._sample, self._buffer_count = StreamSample(), 0
        row_count = 0
        is_cancelled = Event()

        def train_on_buffer(data: Dataset, first_step: int) -> None:
            with self._backend.current():
                for batches, steps in self._layout.iter_calls(data, first_step, shuffle_key):
                    if not is_cancelled.is_set():
                        run_call(data, batches, steps)

        if self._placeholder:
            train_on_buffer(self._make_dataset(self._placeholder), 0)
            return 0
        # Training moves to the worker, because a database cursor may be bound to this thread.
        # MPI calls stay here, since an error must be reported between two of them.
        worker = _Worker() if isinstance(self._layout, LocalLayout) else None
        try:
            for arrays, first_step in self._iter_buffers():
                data = self._make_dataset(arrays)
                if worker:
                    worker.submit(train_on_buffer, data, first_step)
                else:
                    train_on_buffer(data, first_step)
                self._sample.add_rows(*arrays)
                self._buffer_count += 1
                row_count += data.row_count
            if worker:
                worker.wait()
        finally:
            is_cancelled.set()
            if worker:
                worker.shutdown()
        return row_count

    def _iter_buffers(self) -> Iterator[tuple[list[Array], int]]:
        """Yield each buffer with its first step. All but the last hold whole batches."""
        chunks: list[list[Array]] = []
        row_count = byte_count = first_step = 0
        for chunk in self._reader:
            chunks.append(chunk)
            row_count += len(chunk[0])
            byte_count += sum(array.nbytes for array in chunk)
            if row_count < _SHUFFLE_BUFFER_ROWS and byte_count < _SHUFFLE_BUFFER_BYTES:
                continue
            step_count, used_count = self._layout.count_whole_batches(first_step, row_count)
            if used_count:
                arrays = _concatenate(chunks)
                chunks = [[array[used_count:].copy() for array in arrays]]
                row_count, byte_count = row_count - used_count, 0
                yield [array[:used_count] for array in arrays], first_step
                first_step += step_count
        if row_count:
            yield _concatenate(chunks), first_step

    def _make_dataset(self, arrays: list[Array]) -> Dataset:
        return Dataset(self._backend, self._dtype, dict(zip(ARGUMENT_NAMES, arrays)))

    def check_epoch(self, parameters: list[Array], mean_loss: float) -> None:
        sample = self._sample
        is_fully_shuffled = self._shuffle and self._buffer_count == 1
        if is_fully_shuffled or not self._buffer_count or not sample.has_sorted_targets():
            return
        X, y, *weights = sample.arrays
        losses = self._compute_row_losses(parameters, [X, y, *weights])
        baseline = self._compute_row_losses(parameters, [X, sample.shuffle_targets(), *weights])
        require_representative_loss(mean_loss, losses, float(baseline.mean()))

    def _compute_row_losses(self, parameters: list[Array], arrays: list[Array]) -> Array:
        objective = SupervisedObjective(self._model.output_activation, self._loss)
        evaluator = Evaluator(self._model, objective)  # A callback may have changed the loss.
        outputs = evaluator.iter_outputs(self._make_dataset(arrays), parameters)
        return np.concat([self._backend.to_numpy(losses) for (losses,) in outputs], dtype=float)


def _concatenate(chunks: list[list[Array]]) -> list[Array]:
    return [np.concat(arrays) for arrays in zip(*chunks)]


class _Worker:
    """A thread that runs one task at a time. A task's error is raised by the next method call."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._future = Future[None]()
        self._future.set_result(None)

    def submit(self, function: Callable[..., None], *args: object) -> None:
        self.wait()
        self._future = self._executor.submit(copy_context().run, function, *args)

    def wait(self) -> None:
        self._future.result()

    def shutdown(self) -> None:
        self._executor.shutdown(wait=self._future.done())  # Ctrl-C does not wait for a long task.
