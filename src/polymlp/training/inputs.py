"""From the data arguments of `Network.fit` to a batch source and a validation dataset.

With MPI, every method is a collective operation.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polymlp.activations import Softmax, unwrap_activation
from polymlp.data.chunks import ChunkReader, rescale_weights, split_sample_weights
from polymlp.data.column_order import ColumnOrder
from polymlp.data.dataset import Dataset
from polymlp.data.validation import MAX_ROWS, has_no_rows
from polymlp.model import ARGUMENT_NAMES, Model
from polymlp.system import require_memory
from polymlp.training.batch_layout import BatchLayout, LocalLayout, ShardLayout
from polymlp.training.batch_sources import ArraySource, BatchSource
from polymlp.training.config import TrainingConfig
from polymlp.training.distributed import Communicator
from polymlp.training.streaming import StreamSource
from polymlp.types import Array

_VALIDATION_NAMES = tuple(f"validation {name}" for name in ARGUMENT_NAMES)
_MIN_BATCH_SIZE_GRANULARITY = 256


class InputReader:
    """Validates one fit's data. `column_order` gains the training data's column names."""

    def __init__(
        self,
        model: Model,
        config: TrainingConfig,
        column_order: ColumnOrder,
        communicator: Communicator,
    ) -> None:
        self._model, self._config, self._communicator = model, config, communicator
        self._is_distributed = communicator.exchange is not None
        self.column_order = communicator.all_gather(column_order)[0]

    def make_source(self, X: Any, y: Any, sample_weight: Any) -> BatchSource:
        if y is not None:
            return self._make_array_source((X, y, sample_weight))
        if sample_weight is not None and not hasattr(X, "shape"):
            raise ValueError(
                "sample_weight needs X and y as arrays; a source of chunks yields "
                "(X, y, sample_weight) instead"
            )
        return self._make_stream_source(X)

    def read_validation(self, validation: Sequence[Any] | None) -> Dataset | None:
        """Return this rank's validation rows, or None if it has none."""
        if validation is None:
            return None
        # On a copy, because only training data defines the names.
        samples = replace(self.column_order).match_rows(_VALIDATION_NAMES, validation)
        data, row_counts = self._make_dataset(_VALIDATION_NAMES, samples)
        return data if row_counts[self._communicator.rank] else None

    def _make_array_source(self, samples: Sequence[Any]) -> BatchSource:
        model, config = self._model, self._config
        local_order = replace(self.column_order)
        matched_samples = local_order.match_rows(ARGUMENT_NAMES, samples)
        self._merge_column_orders(local_order)
        if local_order != self.column_order:
            matched_samples = replace(self.column_order).match_rows(ARGUMENT_NAMES, samples)
        data, row_counts = self._make_dataset(ARGUMENT_NAMES, matched_samples)
        layout = self._make_layout(row_counts, data.uses_sparse_products)
        source = ArraySource(data, row_counts[self._communicator.rank], layout, config.shuffle)
        if config.epoch_count > 1 and config.has_predictable_scalars:
            source.enable_multi_epoch(model.parameter_count, sum(model.sizes))
        return source

    def _make_stream_source(self, chunks: Any) -> BatchSource:
        config = self._config
        needs_row_count = config.schedule is not None or self._is_distributed
        local_order = replace(self.column_order)
        reader = self._make_chunk_reader(chunks, local_order)
        if config.epoch_count > 1:
            reader.require_reiterable(f"epochs={config.epoch_count} needs more")
        if needs_row_count:
            reader.require_reiterable("schedule and comm need one more, to count the rows")
        has_weights = reader.peek_has_weights()  # The first chunk also defines the column order.
        if has_weights:
            reader.require_reiterable("sample weights need one more, to compute their mean")
        self._merge_column_orders(local_order)
        if local_order == self.column_order:
            self.column_order = local_order  # A later chunk may be the first that has names.
        else:
            reader = self._make_chunk_reader(chunks, self.column_order)

        row_counts, placeholder = [0], None
        if has_weights or needs_row_count:
            row_count, mean_weight = reader.compute_row_count_and_mean_weight()
            row_counts, global_mean = self._gather_counts_and_mean_weight(
                "X", row_count, mean_weight
            )
            reader.global_mean_weight = global_mean
            if self._is_distributed:
                reader.require_row_count(row_count)
            if not row_count:
                placeholder = self._make_placeholder()
        layout = self._make_layout(row_counts, uses_sparse_products=False)
        return StreamSource(self._model, reader, layout, config.shuffle, config.loss, placeholder)

    def _make_chunk_reader(self, chunks: Any, order: ColumnOrder) -> ChunkReader:
        model, loss = self._model, self._config.loss

        def check_samples(names: Sequence[str], chunk: Sequence[Any]) -> list[Array]:
            return model.check_samples(names, order.match_rows(names, chunk), loss)

        allows_empty = self._is_distributed
        return ChunkReader(chunks, model.backend, model.dtype, check_samples, allows_empty)

    def _merge_column_orders(self, local_order: ColumnOrder) -> None:
        """Adopt the names of the lowest rank that has any."""
        merged = self.column_order
        for order in reversed(self._communicator.all_gather(local_order)):
            merged.feature_names = order.feature_names or merged.feature_names
            merged.target_names = order.target_names or merged.target_names

    def _make_dataset(
        self, names: Sequence[str], samples: Sequence[Any]
    ) -> tuple[Dataset, list[int]]:
        """Return this rank's rows, and every rank's row count.

        The sample weights have a mean of 1 over all ranks.
        """
        model, loss = self._model, self._config.loss
        if not self._is_distributed:
            data = model.make_dataset(names, samples, loss)
            return data, [data.row_count]
        X, y, sample_weight = (*samples, None)[:3]
        if is_empty := has_no_rows(X) and has_no_rows(y):
            (X, y), sample_weight = self._make_placeholder(), None
        arrays = model.check_samples(names, (X, y), loss)
        row_count = arrays[0].shape[0]
        weights: list[Array] = []
        mean_weight = 1.0
        if sample_weight is not None:
            *weights, mean_weight = split_sample_weights(
                model.backend, names[2], sample_weight, row_count, model.dtype
            )
        row_counts, global_mean = self._gather_counts_and_mean_weight(
            names[0], 0 if is_empty else row_count, mean_weight
        )
        arrays += rescale_weights(weights, mean_weight / global_mean, row_count, model.dtype)
        return model.wrap_arrays(dict(zip(names, arrays))), row_counts

    def _gather_counts_and_mean_weight(
        self, name: str, row_count: int, mean_weight: float
    ) -> tuple[list[int], float]:
        """Return every rank's row count, and the mean sample weight over all ranks."""
        row_counts, means = zip(*self._communicator.all_gather((row_count, mean_weight)))
        if not any(row_counts):
            raise ValueError(f"{name} has no rows on any rank")
        fractions = np.divide(row_counts, sum(row_counts))
        # Equal means are kept exactly, so that a fit without weights gets none.
        distinct_means = {mean for mean, count in zip(means, row_counts) if count}
        global_mean = distinct_means.pop() if len(distinct_means) == 1 else np.dot(means, fractions)
        if not global_mean:
            raise ValueError(f"no row of {name} has a sample weight above 0")
        return list(row_counts), float(global_mean)

    def _make_placeholder(self) -> list[Array]:
        """Return X and y with one row, which a rank without rows uses as padding."""
        model = self._model
        has_labels = isinstance(unwrap_activation(model.output_activation), Softmax)
        X = np.zeros((1, model.sizes[0]), model.dtype)
        # 1 is a valid class label, probability and target for every loss.
        return [X, np.ones(1 if has_labels else (1, model.sizes[-1]), model.dtype)]

    def _make_layout(self, row_counts: list[int], uses_sparse_products: bool) -> BatchLayout:
        model, config = self._model, self._config
        total_row_count = sum(row_counts)
        # With fewer rows than `batch_size`, a rounded size lets one program serve many datasets.
        row_count = total_row_count or MAX_ROWS
        granularity = max(_MIN_BATCH_SIZE_GRANULARITY, 2 ** row_count.bit_length() // 16)
        batch_size = min(config.batch_size, -(-row_count // granularity) * granularity)

        state_elements = 2 * model.parameter_count * (1 + config.optimizer.n_moments)
        unit_count = sum(model.sizes[1:] if uses_sparse_products else model.sizes)
        required_bytes = model.get_byte_count(state_elements + 3 * batch_size * unit_count)
        require_memory(required_bytes, f"training {model.sizes} in batches of {batch_size:,}")
        if self._is_distributed:
            return ShardLayout(batch_size, row_counts, self._communicator)
        return LocalLayout(batch_size, total_row_count)
