"""Training loops in each library, for fit.py.

Each `make_*_trainer(workload, X, y, ...)` returns a function that trains `workload.epoch_count`
shuffled epochs and returns the last epoch's mean loss. The data is moved to the device in advance.
Matmuls use the workload's dtype, unless `tf32` or `bf16` is set.
"""

import math
from functools import partial

import numpy as np

LEARNING_RATE = 1e-3
BETA1 = 0.9
BETA2 = 0.999
EPS = 1e-8
MAX_STEPS_PER_GRAPH = 20


def make_polymlp_trainer(workload, X, y, **options):
    network = workload.make_network(**options)
    X, y = network.backend.asarray(X), network.backend.asarray(y)

    def train():
        history = network.fit(X, y, epochs=workload.epoch_count, batch_size=workload.batch_size)
        return history.loss[-1]

    return train


def _repeat_epochs(train_epoch, workload):
    def train():
        for _ in range(workload.epoch_count):
            loss = train_epoch()
        return loss

    return train


def make_sklearn_trainer(workload, X, y):
    from sklearn.neural_network import MLPClassifier

    hidden_sizes = workload.sizes[1:-1]
    model = MLPClassifier(hidden_sizes, alpha=0, batch_size=workload.batch_size, random_state=0)
    classes = np.arange(workload.sizes[-1])
    return _repeat_epochs(lambda: model.partial_fit(X, y, classes=classes).loss_, workload)


def _split_flat_buffer(buffer, shapes):
    """Return consecutive views of `buffer` with the given `shapes`."""
    offsets = np.cumsum([math.prod(shape) for shape in shapes])[:-1]
    return [view.reshape(shape) for view, shape in zip(np.split(buffer, offsets), shapes)]


def make_numpy_trainer(workload, X, y):
    """Use explicit backpropagation, with in-place Adam on one flat parameter buffer."""
    initial_parameters = [parameter.T for parameter in workload.make_initial_parameters()]
    shapes = [parameter.shape for parameter in initial_parameters]
    flat_parameters = np.concatenate([parameter.ravel() for parameter in initial_parameters])
    flat_gradients, m, v, scratch = (np.zeros_like(flat_parameters) for _ in range(4))
    parameters = _split_flat_buffer(flat_parameters, shapes)
    gradients = _split_flat_buffer(flat_gradients, shapes)
    batch_positions = np.arange(workload.batch_size)
    rng = np.random.default_rng(0)
    step_number = 0

    def compute_gradients(inputs, labels):
        """Write the mean loss's gradients to `gradients`, and return the summed loss."""
        activations = [inputs]
        for W, b in zip(parameters[:-2:2], parameters[1:-2:2]):
            activations.append(np.maximum(activations[-1] @ W + b, 0))
        z = activations[-1] @ parameters[-2] + parameters[-1]
        delta = np.exp(z - z.max(axis=1, keepdims=True))
        delta /= delta.sum(axis=1, keepdims=True)
        loss_sum = -np.log(delta[batch_positions, labels]).sum()
        delta[batch_positions, labels] -= 1
        delta /= workload.batch_size
        for index in reversed(range(len(activations))):
            np.matmul(activations[index].T, delta, out=gradients[2 * index])
            delta.sum(axis=0, out=gradients[2 * index + 1])
            if index:
                delta = (delta @ parameters[2 * index].T) * (activations[index] > 0)
        return loss_sum

    def apply_adam():
        nonlocal step_number, flat_parameters, m, v, scratch
        step_number += 1
        m *= BETA1
        m += np.multiply(flat_gradients, 1 - BETA1, out=scratch)
        v *= BETA2
        np.multiply(flat_gradients, flat_gradients, out=scratch)
        v += np.multiply(scratch, 1 - BETA2, out=scratch)
        bias_correction = (1 - BETA2**step_number) ** 0.5
        step_size = LEARNING_RATE * bias_correction / (1 - BETA1**step_number)
        np.sqrt(v, out=scratch)
        scratch += EPS * bias_correction
        np.divide(m, scratch, out=scratch)
        flat_parameters -= np.multiply(scratch, step_size, out=scratch)

    def train_epoch():
        loss_sum = 0.0
        for row_indices in rng.permutation(len(X)).reshape(-1, workload.batch_size):
            loss_sum += compute_gradients(X[row_indices], y[row_indices])
            apply_adam()
        return loss_sum / len(X)

    return _repeat_epochs(train_epoch, workload)


def make_torch_trainer(workload, X, y, device="cpu", tf32=False, bf16=False, **options):
    import torch
    from torch.nn import functional

    torch.backends.cuda.matmul.allow_tf32 = tf32
    X, y = torch.as_tensor(X, device=device), torch.as_tensor(y, device=device)

    activation = {
        "identity": lambda z: z,
        "relu": torch.relu_,
        "gelu": partial(functional.gelu, approximate="tanh"),
        "softmax": partial(torch.softmax, dim=1),
    }.get(workload.activation) or getattr(functional, workload.activation)

    def compute_loss(parameters, row_indices):
        a = X.index_select(0, row_indices)
        for W, b in zip(parameters[:-2:2], parameters[1:-2:2]):
            a = activation(functional.linear(a, W, b))
        logits = functional.linear(a, *parameters[-2:])
        return functional.cross_entropy(logits, y.index_select(0, row_indices))

    if bf16:
        compute_loss = torch.autocast(device, torch.bfloat16)(compute_loss)
    return make_torch_loop_trainer(workload, compute_loss, device, **options)


def make_torch_loop_trainer(workload, compute_loss, device="cpu", compiled=False, cuda_graph=False):
    """Run eagerly with fused Adam, or compile the whole step. Both can run as a CUDA graph.

    `compute_loss(parameters, row_indices)` returns a batch's mean loss.
    """
    import torch

    torch.set_flush_denormal(True)
    parameters = [torch.tensor(p, device=device) for p in workload.make_initial_parameters()]
    loss_sum = torch.zeros((), device=device)
    row_count = workload.batch_size * workload.step_count
    if compiled:
        torch.compiler.reset()
        first_moments = [torch.zeros_like(parameter) for parameter in parameters]
        second_moments = [torch.zeros_like(parameter) for parameter in parameters]
        step_number = torch.zeros((), device=device)

        @torch.compile(fullgraph=True, dynamic=False)
        def run_step(row_indices):
            gradients, loss = torch.func.grad_and_value(compute_loss)(parameters, row_indices)
            loss_sum.add_(loss)
            step_number.add_(1)
            bias_correction = (1 - BETA2**step_number).sqrt()
            step_size = LEARNING_RATE * bias_correction / (1 - BETA1**step_number)
            for parameter, g, m, v in zip(parameters, gradients, first_moments, second_moments):
                m.lerp_(g, 1 - BETA1)
                v.lerp_(g * g, 1 - BETA2)
                parameter.sub_(step_size * m / (v.sqrt() + EPS * bias_correction))
    else:
        for parameter in parameters:
            parameter.requires_grad_()
        optimizer = torch.optim.Adam(parameters, fused=True, capturable=cuda_graph)

        def run_step(row_indices):
            optimizer.zero_grad()
            loss = compute_loss(parameters, row_indices)
            loss.backward()
            optimizer.step()
            loss_sum.add_(loss.detach())

    if cuda_graph:
        train_on_rows = _CapturedSteps(run_step, workload)
        index_shape = (-1, *train_on_rows.row_indices.shape)
    else:
        train_on_rows = run_step
        index_shape = (-1, workload.batch_size)

    def train_epoch():
        loss_sum.zero_()
        for row_indices in torch.randperm(row_count, device=device).view(index_shape):
            train_on_rows(row_indices)
        return loss_sum.item() / workload.step_count

    return _repeat_epochs(train_epoch, workload)


class _CapturedSteps:
    """Consecutive training steps captured in one CUDA graph, which amortizes the launch cost."""

    def __init__(self, run_step, workload):
        import torch

        # A graph records device addresses but owns none of its inputs. `run_step` owns the
        # labels, parameters and optimizer state: without this reference PyTorch frees them and
        # reuses their memory while the graph still accesses it.
        self.run_step = run_step
        step_count = math.gcd(workload.step_count, MAX_STEPS_PER_GRAPH)
        first_rows = torch.arange(step_count * workload.batch_size, device="cuda")
        self.row_indices = first_rows.view(step_count, workload.batch_size)

        # Compilation and optimizer state allocation must precede the capture, on a side stream.
        warmup_stream = torch.cuda.Stream()
        warmup_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warmup_stream):
            self._run_steps()
        torch.cuda.current_stream().wait_stream(warmup_stream)

        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self._run_steps()

    def _run_steps(self):
        for batch_indices in self.row_indices:
            self.run_step(batch_indices)

    def __call__(self, row_indices):
        """Train on `row_indices`, with shape (steps per graph, batch size)."""
        self.row_indices.copy_(row_indices)
        self.graph.replay()


def make_jax_trainer(workload, X, y, unroll=1, samples_as_columns=False, tf32=False, bf16=False):
    """XLA's speed depends on the layout, so samples can be rows (x @ W) or columns (W @ x)."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_default_matmul_precision", "tensorfloat32" if tf32 else "highest")
    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    parameters = [
        parameter if samples_as_columns else parameter.T
        for parameter in workload.make_initial_parameters()
    ]
    feature_axis = 0 if samples_as_columns else 1
    activation = getattr(jax.nn, workload.activation)
    if workload.activation == "softmax":
        activation = partial(activation, axis=feature_axis)

    def matmul(a, b):
        dtype = jnp.bfloat16 if bf16 else X.dtype
        return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=X.dtype)

    def compute_loss(parameters, step_number, inputs, labels):
        a = inputs.T if samples_as_columns else inputs
        for W, b in zip(parameters[::2], parameters[1::2]):
            z = matmul(W, a) + b[:, None] if samples_as_columns else matmul(a, W) + b
            a = activation(z)
        targets = jax.nn.one_hot(labels, z.shape[feature_axis], axis=feature_axis, dtype=z.dtype)
        return -(jax.nn.log_softmax(z, feature_axis) * targets).sum() / len(labels)

    return make_jax_scan_trainer(workload, compute_loss, parameters, (X, y), unroll)


def make_jax_scan_trainer(workload, compute_loss, parameters, data, unroll):
    """Run all epochs as one jitted scan, with the state's buffers donated.

    `compute_loss(parameters, step_number, *batch)` returns the mean loss on some rows of `data`.
    """
    import jax
    import jax.numpy as jnp

    on_gpu = jax.default_backend() == "gpu"
    row_count = len(data[0])
    data = [jnp.asarray(array) for array in data]
    parameters = [jnp.asarray(parameter) for parameter in parameters]
    first_moments = [jnp.zeros_like(parameter) for parameter in parameters]
    second_moments = [jnp.zeros_like(parameter) for parameter in parameters]
    state = parameters, first_moments, second_moments, jnp.zeros((), workload.dtype)

    def gather_rows(array, row_indices):
        return array.at[row_indices].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def run_step(data, state, row_indices):
        parameters, first_moments, second_moments, step_number = state
        batch = [gather_rows(array, row_indices) for array in data]
        loss, gradients = jax.value_and_grad(compute_loss)(parameters, step_number, *batch)
        step_number += 1
        bias_correction = jnp.sqrt(1 - BETA2**step_number)
        step_size = LEARNING_RATE * bias_correction / (1 - BETA1**step_number)
        first_moments = [BETA1 * m + (1 - BETA1) * g for m, g in zip(first_moments, gradients)]
        second_moments = [
            BETA2 * v + (1 - BETA2) * g * g for v, g in zip(second_moments, gradients)
        ]
        parameters = [
            parameter - step_size * m / (jnp.sqrt(v) + EPS * bias_correction)
            for parameter, m, v in zip(parameters, first_moments, second_moments)
        ]
        return (parameters, first_moments, second_moments, step_number), loss

    @partial(jax.jit, donate_argnums=0)
    def run_epochs(state, data, order_or_seed):
        if on_gpu:
            keys = jax.random.split(jax.random.key(order_or_seed), workload.epoch_count)
            order = jax.vmap(lambda key: jax.random.permutation(key, row_count))(keys)
        else:
            order = order_or_seed
        batches = order.reshape(-1, workload.batch_size)
        state, losses = jax.lax.scan(partial(run_step, data), state, batches, unroll=unroll)
        return state, losses[-workload.step_count :].mean()

    rng = np.random.default_rng(0)
    sequential_order = np.broadcast_to(np.arange(row_count), (workload.epoch_count, row_count))

    def train():
        nonlocal state
        if on_gpu:  # Shuffle on the device. On a CPU, NumPy shuffles faster than XLA.
            order_or_seed = rng.integers(2**31)
        else:
            order_buffer = np.empty(sequential_order.shape, int)
            order_or_seed = rng.permuted(sequential_order, axis=1, out=order_buffer)
        state, loss = run_epochs(state, data, order_or_seed.astype(np.int32))
        return float(loss)

    return train
