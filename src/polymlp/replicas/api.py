"""`fit_networks`: validating the arguments, preparing each network's fit, and reporting."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from polymlp.argument_checks import check_callbacks, check_integer
from polymlp.losses import Loss
from polymlp.network import Network, UserCallback, get_model, require_trainable
from polymlp.optimizers import Optimizer
from polymlp.replicas.arguments import (
    PerNetwork,
    check_networks,
    expand_argument,
    expand_optimizers,
    expand_validation,
    name_network_in_errors,
    require_distinct_paths,
    require_shared,
)
from polymlp.replicas.inputs import SharedInputReader
from polymlp.replicas.progress import SharedProgress
from polymlp.replicas.replica import Replica
from polymlp.replicas.scheduling import train_replicas
from polymlp.training.config import TrainingConfig, check_dropout_rates
from polymlp.training.distributed import LocalCommunicator
from polymlp.training.fit import Fit
from polymlp.training.history import History
from polymlp.training.metrics import MetricsArgument, get_metrics


def fit_networks(
    networks: Iterable[Network],
    X: Any,
    y: Any,
    loss: str | Loss | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | PerNetwork | None = None,
    epochs: int = 10,
    batch_size: int = 128,
    *,
    shuffle: bool = True,
    sample_weight: Any = None,
    validation: Sequence[Any] | PerNetwork | None = None,
    patience: int | PerNetwork | None = None,
    metrics: MetricsArgument | None = None,
    dropout: float | Sequence[float] | PerNetwork = 0.0,
    l2: float | PerNetwork = 0.0,
    max_grad_norm: float | PerNetwork | None = None,
    schedule: Callable[[Any], Any] | PerNetwork | None = None,
    callbacks: UserCallback | Sequence[UserCallback] | PerNetwork = (),
    checkpoint: PerNetwork | None = None,
    progress: bool | None = None,
) -> list[History]:
    """Train many networks at once, in place, and return one history for each.

    Each network ends as its own `fit` would leave it, to rounding. One that diverges keeps its last
    good weights: `diverged` is set in its history, and a warning names its index.

    The arguments are those of `Network.fit`. Any but X, `loss`, `epochs`, `batch_size`, `shuffle`,
    `metrics` and `progress` can be a `PerNetwork`, which holds one value for each network.

    Args:
        networks: distinct networks with the same architecture, backend and dtype.
        X: shape (samples, inputs). It may be sparse or memory-mapped, but not a source of chunks.
        y: shape (samples, outputs); or (samples,), for one output or for class labels.
        optimizer: one for all networks, or a list with one for each, all of the same class.
        callbacks: called as `callback(network, history)` after each epoch of each network. True
            stops that network.
        checkpoint: a `PerNetwork` of distinct files.
    """
    networks = check_networks(networks)
    require_shared(X=X, loss=loss, epochs=epochs, batch_size=batch_size, shuffle=shuffle)
    require_shared(metrics=metrics, progress=progress)
    count = len(networks)
    expand = partial(expand_argument, network_count=count)
    targets, weights = expand("y", y), expand("sample_weight", sample_weight)
    if any(target is None for target in targets):
        raise ValueError("fit_networks needs X and y as arrays: it cannot read a source of chunks")
    validations = expand_validation(validation, count)
    optimizers = expand_optimizers(optimizer, count)
    patiences, dropouts = expand("patience", patience), expand("dropout", dropout)
    penalties, max_norms = expand("l2", l2), expand("max_grad_norm", max_grad_norm)
    schedules = expand("schedule", schedule)
    if not isinstance(callbacks, PerNetwork):
        callbacks = check_callbacks(callbacks)  # It may be an iterator.
    callback_lists, paths = expand("callbacks", callbacks), expand("checkpoint", checkpoint)
    require_distinct_paths(paths)
    first_model = get_model(networks[0])
    shared_loss = first_model.get_loss(loss)
    shared_metrics = get_metrics(metrics, first_model.output_activation, shared_loss)

    def make_fit(index: int, network: Network) -> Fit:
        require_trainable(network)
        model = get_model(network)
        config = TrainingConfig(
            loss=shared_loss,
            optimizer=optimizers[index],
            epoch_count=check_integer("epochs", epochs, minimum=0 if network.epochs_trained else 1),
            batch_size=batch_size,
            shuffle=shuffle,
            patience=patiences[index],
            dropout_rates=check_dropout_rates(dropouts[index], model.hidden_dense_count),
            dropout_layers=model.dropout_layers,
            l2=penalties[index],
            max_grad_norm=max_norms[index],
            schedule=schedules[index],
            metrics=shared_metrics,
        )
        return Fit(
            network=network,
            model=model,
            config=config,
            communicator=LocalCommunicator(),
            user_callbacks=check_callbacks(callback_lists[index]),
            check_trainable=partial(require_trainable, network),
            checkpoint=paths[index],
            progress=False,
        )

    reader, replicas = SharedInputReader(X), []
    with first_model.backend.current():
        for index, network in enumerate(networks):  # All are validated before any is trained.
            with name_network_in_errors(index):
                fit = make_fit(index, network)
                fit.check_arguments(validations[index])
                inputs = reader.read_inputs(fit, targets[index], weights[index], validations[index])
                replicas.append(Replica(index, fit, inputs))
        with closing(SharedProgress(replicas, progress)):
            train_replicas(replicas)
    histories = [replica.history for replica in replicas]
    _warn_of_divergence(histories)
    return histories


def _warn_of_divergence(histories: list[History]) -> None:
    if indices := [index for index, history in enumerate(histories) if history.diverged]:
        warnings.warn(
            f"training diverged for the networks at indices {indices}: the loss or the weights "
            "grew without bound. They keep their last good weights, and history.diverged is True. "
            "Lower their learning rates, or scale X and y to about 1",
            RuntimeWarning,
            stacklevel=3,
        )
