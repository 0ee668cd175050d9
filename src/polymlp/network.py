"""The public handle on a model: it validates arguments, and delegates the work."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np

from polymlp.activations import Activation, get_activation
from polymlp.argument_checks import check_callbacks, check_integer, get_dtype_name
from polymlp.backend import Backend, with_backend_context
from polymlp.data.column_order import ColumnNames, ColumnOrder, may_have_names
from polymlp.data.validation import check_numeric_array, match_input_type, to_ndarray
from polymlp.inference import run_inference
from polymlp.jacobian import compute_jacobian
from polymlp.layers.base import (
    BaseLayer,
    bind_layers,
    count_parameters,
    get_trainable,
    iter_layers,
    require_standard_layers,
)
from polymlp.layers.builtin import format_layers
from polymlp.layers.composition import check_layer_list
from polymlp.layers.dense import Layer
from polymlp.layers.layout import plan_layout
from polymlp.losses import Loss
from polymlp.manual_step import ManualStep
from polymlp.model import ARGUMENT_NAMES, Model
from polymlp.optimizers import LBFGS, Adam, Optimizer
from polymlp.overrides import require_no_override, require_writable
from polymlp.runtime.registry import get_backend
from polymlp.steps import HiddenStep, LogitsStep, PredictStep
from polymlp.system import require_memory
from polymlp.training.config import TrainingConfig, check_dropout_rates
from polymlp.training.distributed import Communicator, LocalCommunicator, MpiCommunicator
from polymlp.training.fit import Fit
from polymlp.training.gradients import compute_mean_gradients
from polymlp.training.history import History
from polymlp.training.metrics import MetricsArgument, get_metrics
from polymlp.types import Array, FilePath

UserCallback = Callable[["Network", History], Any]


class Network:
    """A multilayer perceptron.

    `forward` and `backward` take samples as columns, as the equations do. Every other method takes
    them as rows. Results are NumPy arrays, unless the input was an array of the backend's library.

    Args:
        layers: from input to output: `Layer`, `Residual`, `LayerNorm`, `Dropout`, `Embedding`,
            `FourierFeatures` or your own `Module`. Weights that were assigned or edited are kept.
        backend: a name from `available_backends()`, "auto", or a `Backend`.
        dtype: "float32" or "float64".
        seed: determines the initial weights, the row order and the dropout masks on every backend.
        **options: passed to the backend, such as `device`.
    """

    layers: tuple[Any, ...]
    stable_name = "Network"  # So the key of a schedule that refers to it ignores the weights.

    def __init__(
        self,
        layers: Iterable[BaseLayer] | BaseLayer,
        backend: str | Backend = "auto",
        dtype: Any = "float32",
        seed: int | None = None,
        **options: Any,
    ) -> None:
        layers = check_layer_list(layers, "a network")
        require_standard_layers(iter_layers(layers))
        self.dtype = get_dtype_name(dtype)
        sizes, positions, level_counts = plan_layout(layers, self.dtype)
        self.backend = get_backend(backend, **options)
        self.backend.asarray(np.zeros(1), self.dtype)  # Raises if the backend lacks the dtype.
        seed = secrets.randbits(64) if seed is None else check_integer("seed", seed, minimum=0)
        if not (parameter_count := count_parameters(layers)):
            raise ValueError("a network needs a layer that has parameters")
        require_memory(parameter_count * np.dtype(self.dtype).itemsize, f"a network of {sizes}")

        self.layers, states = bind_layers(layers, positions, self.backend, self.dtype, seed)
        self._all_layers = tuple(iter_layers(self.layers))
        self._model = Model(states, sizes, level_counts, self.backend, self.dtype, seed)
        if len(self.feature_names or ()) != sizes[0]:  # A reused embedding can have other inputs.
            self.feature_names = None
        self._manual_step = ManualStep(states, self.backend, sizes[0], level_counts)

    @classmethod
    def from_sizes(
        cls,
        sizes: Iterable[int],
        activation: str | Activation | Sequence[str | Activation | None] | None = None,
        output: str | Activation | None = None,
        **arguments: Any,
    ) -> Self:
        """Build a network of dense layers.

        Args:
            sizes: the number of inputs, then the width of each layer.
            activation: of all hidden layers, or a list with one for each. None is leaky ReLU.
            output: the last layer's activation. None is the identity.
            **arguments: passed to `Network`.
        """
        shapes = list(pairwise(sizes))
        if not shapes:
            raise ValueError("sizes needs at least two widths: the inputs and the outputs")
        activations = [*_list_hidden_activations(activation, len(shapes) - 1), output]
        layers = [Layer(n_out, n_in, f) for (n_in, n_out), f in zip(shapes, activations)]
        return cls(layers, **arguments)

    def forward(self, x: Any) -> Array:
        """Return the outputs, with shape (outputs, samples), and save what `backward` needs.

        Args:
            x: shape (inputs, samples), or (inputs,) for one sample.
        """
        _require_standard_method(self, "forward")
        if self.feature_names and hasattr(x, "keys"):  # A labeled sample, or a transposed frame.
            X = get_column_order(self).match_features("x", getattr(x, "T", x))
            x = to_ndarray("x", X).T
        return self._manual_step.run_forward(x, self._model.get_parameters(), self.dtype)

    def backward(self, g: Any, learning_rate: float) -> Array:
        """Take one gradient descent step, and return ∂L/∂x, with shape (inputs, samples).

        Args:
            g: ∂L/∂ŷ for the latest `forward`, with shape (outputs, samples).
            learning_rate: the step size.
        """
        _require_standard_method(self, "backward")
        parameters = self._model.get_parameters()
        return self._manual_step.run_backward(g, learning_rate, parameters, self.dtype)

    def predict(self, X: Any) -> Array:
        """Return the outputs, (samples, outputs), for X with shape (samples, inputs)."""
        return self._run_inference(PredictStep, X)[0]

    def logits(self, X: Any) -> Array:
        """Return the outputs before the last activation. Shapes are as for `predict`."""
        return self._run_inference(LogitsStep, X)[0]

    def hidden(self, X: Any) -> list[Array]:
        """Return the output of each layer but the last, (samples, units), for X as in `predict`."""
        return self._run_inference(HiddenStep, X) if len(self.layers) > 1 else []

    def compute_jacobian(self, X: Any) -> Array:
        """Return the derivatives of `predict`, with shape (samples, outputs, inputs).

        Args:
            X: shape (samples, inputs). For a table, the inputs are in the order of `feature_names`.
        """
        return compute_jacobian(get_model(self), self._match_columns(X))

    def _run_inference(self, step_type: type[PredictStep], X: Any) -> list[Array]:
        if type(X) is not np.ndarray or X.dtype.names:  # Saves a call for a one-row prediction.
            X = self._match_columns(X)
        return run_inference(get_model(self), step_type, X)

    def _match_columns(self, X: Any) -> Any:
        if not may_have_names(X):
            return X
        X = get_column_order(self).match_features("X", X)
        return check_numeric_array(self.backend, "X", X)

    @with_backend_context
    def gradients(
        self, X: Any, y: Any, loss: str | Loss | None = None, sample_weight: Any = None
    ) -> list[tuple[Array | None, ...]]:
        """Return [(dW, db), ...] for the mean loss over these rows, without changing the network.

        There is a tuple for each layer that has parameters, in the order of `get_parameters`. Each
        gradient has the shape of its parameter, or is None if that is not trainable. The arguments
        are as for `fit`.
        """
        require_standard_methods(self)
        model = self._model
        loss = model.get_loss(loss)
        samples = get_column_order(self).match_rows(ARGUMENT_NAMES, (X, y, sample_weight))
        data = model.make_dataset(ARGUMENT_NAMES, samples, loss)
        gradients = compute_mean_gradients(model, data, loss) if model.module.is_trainable else []
        results = (match_input_type(self.backend, X, gradient) for gradient in gradients)
        return [
            tuple(next(results) if leaf.is_updated else None for _ in leaf.parameters)
            for leaf in model.leaves.values()
            if leaf.parameters
        ]

    def get_parameters(self) -> dict[str, Array]:
        """Return the live arrays by name: "1.2.W" is `layers[1].layers[2].W`."""
        return dict(zip(self._model.module.parameter_specs, self._model.get_parameters()))

    @with_backend_context
    def fit(
        self,
        X: Any,
        y: Any = None,
        loss: str | Loss | None = None,
        optimizer: Optimizer | LBFGS | None = None,
        epochs: int = 10,
        batch_size: int = 128,
        *,
        shuffle: bool = True,
        sample_weight: Any = None,
        validation: Sequence[Any] | None = None,
        patience: int | None = None,
        metrics: MetricsArgument | None = None,
        dropout: float | Sequence[float] = 0.0,
        l2: float = 0.0,
        max_grad_norm: float | None = None,
        schedule: Callable[[Any], Any] | None = None,
        callbacks: UserCallback | Sequence[UserCallback] = (),
        checkpoint: FilePath | None = None,
        progress: bool | None = None,
        comm: Any = None,
    ) -> History:
        """Train from the current weights and optimizer state, and return the losses.

        An epoch that diverges, reads invalid data or is interrupted is discarded.

        Args:
            X: shape (samples, inputs); it may be memory-mapped. With y=None, an iterable of (X, y)
                or (X, y, sample_weight) chunks, or a function that returns one for each pass.
            y: shape (samples, outputs); or (samples,), for one output, for several quantiles, or
                for the class labels of a softmax output.
            loss: by default "cross_entropy" for softmax or sigmoid outputs, else "squared_error".
            optimizer: `Adam()`, which is the default, `SGD()`, `Muon()` or `LBFGS()`.
            epochs: the maximum number of passes over the data. `LBFGS` takes several per epoch.
            batch_size: the rows per step. With `comm`, on all ranks together.
            shuffle: whether each epoch reads the rows in a new random order.
            sample_weight: shape (samples,); the relative weight of each row in the loss.
            validation: (X, y) or (X, y, sample_weight), evaluated after each epoch.
            patience: stop after this many epochs without a new lowest validation loss. However
                many epochs run, the best one's weights are restored. A checkpoint keeps both.
            metrics: what to record in the history beside the loss: a list, or a dict by name. Each
                is a name such as "accuracy" or "mean_absolute_error", or a function `(xp, a, y)`
                from outputs and targets, (outputs, samples), to values with shape (samples,).
            dropout: the probability of dropping a hidden unit: one rate, or one per hidden
                `Layer`. It does not reach inside a `Residual`.
            l2: adds l2 ‖W‖² / 2 to the summed loss of each batch, as scikit-learn's `alpha` does.
            max_grad_norm: scales each step's gradients down to at most this joint 2-norm, as
                PyTorch's `clip_grad_norm_` does. They include `l2`, but not weight decay.
            schedule: maps the epochs trained under it, a float, to a factor on the learning rate.
            callbacks: called as `callback(network, history)` after each epoch. True stops training.
            checkpoint: a file to `save` to after each epoch.
            progress: whether to show a bar. By default it appears after one second, in terminals
                and notebooks.
            comm: an mpi4py communicator. Each rank passes its own rows, and all ranks end with the
                same network.
        """
        model = self._model
        communicator: Communicator = LocalCommunicator()
        if comm is not None:
            communicator = MpiCommunicator(comm, self.backend, self.dtype, self.n_parameters)
        with communicator.propagate_errors():
            require_trainable(self)
            # A checkpoint from the last epoch leaves 0 epochs to resume.
            min_epochs = 0 if self.epochs_trained else 1
            loss = model.get_loss(loss)
            config = TrainingConfig(
                loss=loss,
                optimizer=Adam() if optimizer is None else optimizer,
                epoch_count=int(check_integer("epochs", epochs, minimum=min_epochs)),
                batch_size=batch_size,
                shuffle=shuffle,
                patience=patience,
                dropout_rates=check_dropout_rates(dropout, model.hidden_dense_count),
                dropout_layers=model.dropout_layers,
                l2=l2,
                max_grad_norm=max_grad_norm,
                schedule=schedule,
                metrics=get_metrics(metrics, model.output_activation, loss),
            )
            fit = Fit(
                network=self,
                model=model,
                config=config,
                communicator=communicator,
                user_callbacks=check_callbacks(callbacks),
                check_trainable=partial(require_trainable, self),
                checkpoint=checkpoint,
                progress=progress,
            )
            return fit.run((X, y, sample_weight), validation)

    def to(self, backend: str | Backend, dtype: Any = None, **options: Any) -> Self:
        """Return a copy, with the training state, on another backend or in another dtype.

        The arguments are as for `Network`. dtype=None keeps the current dtype.
        """
        model = self._model
        seed = model.training_state.seed
        copy = type(self)(self.layers, backend, dtype or self.dtype, seed, **options)

        def convert(array: Array) -> Array:
            host_copy = np.array(self.backend.to_numpy(array), copy.dtype)
            return copy.backend.asarray(host_copy, copy.dtype)

        copy._model.training_state = model.training_state.convert_arrays(convert)
        copy._model.best_epoch = model.best_epoch and model.best_epoch.convert_arrays(convert)
        return copy

    def reset_schedule(self) -> None:
        """Make the next `fit` start its schedule at epoch 0. The optimizer's state is kept."""
        self._model.training_state = replace(self._model.training_state, schedule=None)

    def save(self, path: FilePath) -> None:
        """Write the network and its training state to a safetensors file, for `polymlp.load`."""
        from polymlp.io.serializer import save  # It constructs networks, so it imports this module.

        save(self, path)

    @property
    def feature_names(self) -> ColumnNames:
        """The column names of X in `fit`, by which later tables are matched; None is by index."""
        return self._model.layers[0].input_names

    @feature_names.setter
    def feature_names(self, names: ColumnNames) -> None:
        self._model.layers[0].input_names = names

    @property
    def target_names(self) -> ColumnNames:
        """The same for y."""
        return self._model.layers[-1].output_names

    @target_names.setter
    def target_names(self, names: ColumnNames) -> None:
        self._model.layers[-1].output_names = names

    @property
    def epochs_trained(self) -> int:
        """The number of epochs in all calls of `fit`."""
        return self._model.training_state.epoch_count

    @property
    def n_parameters(self) -> int:
        """The number of elements in `get_parameters`."""
        return self._model.parameter_count

    @property
    def trainable(self) -> bool:
        """Whether any layer is trainable. Assignment sets them all."""
        return get_trainable(self.layers)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        for layer in self.layers:
            layer.trainable = value

    def __repr__(self) -> str:
        return (
            f"Network({format_layers(self.layers)}, backend={self.backend.name!r}, "
            f"dtype={self.dtype!r})  # {self.n_parameters:,} parameters"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "layers" and hasattr(self, name):  # Compiled code and moments depend on them.
            raise AttributeError("a network's layers are fixed: create a new Network instead")
        super().__setattr__(name, value)


_NETWORK_METHODS = {"forward": Network.forward, "backward": Network.backward}
_NETWORK_FORWARD, _LAYER_FORWARD = Network.forward, Layer.forward


def get_model(network: Network) -> Model:
    """Return the model behind `network`. Raise if it would bypass an overridden `forward`."""
    if type(network).forward is not _NETWORK_FORWARD or "forward" in network.__dict__:
        require_no_override(network, {"forward": _NETWORK_FORWARD})
    for layer in network._all_layers:  # Inline, because a one-row prediction notices each call.
        if type(layer).forward is not _LAYER_FORWARD or "forward" in layer.__dict__:
            require_standard_layers([layer])
    return network._model


def get_column_order(network: Network) -> ColumnOrder:
    return ColumnOrder(network._model.sizes[0], network.feature_names, network.target_names)


def require_standard_methods(network: Network) -> None:
    """Raise if the network or a layer overrides anything that a compiled step bypasses."""
    require_no_override(network, _NETWORK_METHODS)
    require_standard_layers(network._all_layers)


def require_trainable(network: Network) -> None:
    require_standard_methods(network)
    require_writable(network._model.leaves)


def _require_standard_method(network: Network, name: str) -> None:
    """Raise if a layer overrides the method `name`. It is faster than checking everything."""
    original = getattr(BaseLayer, name)
    for layer in network._all_layers:
        if name in layer.__dict__ or getattr(type(layer), name) is not original:
            require_standard_layers([layer])


def _list_hidden_activations(activation: Any, hidden_layer_count: int) -> list[Any]:
    if not isinstance(activation, list | tuple):
        if activation is not None:
            get_activation(activation)  # An unknown name is an error even with no hidden layer.
        return [activation] * hidden_layer_count
    if len(activation) != hidden_layer_count:
        raise ValueError(
            f"activation has {len(activation)} items, but sizes has {hidden_layer_count} hidden "
            "layers. The last layer's activation is the argument output"
        )
    return list(activation)
