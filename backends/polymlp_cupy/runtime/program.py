"""A traced step compiled for a GPU: it builds the arguments of a call, and launches it."""

from typing import Any, NamedTuple

import numpy as np

from polymlp.programs import Batches, StepResult
from polymlp.trace import ops
from polymlp.trace.arguments import ArgumentLayout
from polymlp.trace.graph import resolve_shape
from polymlp.trace.program import TracedGraph
from polymlp.trace.replication import (
    collect_replica_arguments,
    locate_order,
    locate_replicas,
    make_argument_blocks,
    pack_replica_scalars,
)
from polymlp.types import Array
from polymlp_cupy.codegen.arguments import Header
from polymlp_cupy.codegen.phased import PhasedModule
from polymlp_cupy.codegen.resident import ResidentModule
from polymlp_cupy.runtime.device import Gpu
from polymlp_cupy.runtime.launchers import Launcher, PhasedLauncher, ResidentLauncher
from polymlp_cupy.schedule.phased import PhasedPlan
from polymlp_cupy.schedule.plan import ExecutionPlan, ScheduleConfig
from polymlp_cupy.schedule.resident import try_plan_resident


class CompileOptions(NamedTuple):
    """With the traced step, the key under which a `GpuProgram` is cached."""

    gpu: Gpu
    config: ScheduleConfig


def generate_module(
    traced_graph: TracedGraph, config: ScheduleConfig
) -> ResidentModule | PhasedModule:
    layout = ArgumentLayout(traced_graph, len(Header._fields))
    if plan := try_plan_resident(traced_graph, config, layout.word_count):
        return ResidentModule(plan, layout)
    return PhasedModule(PhasedPlan(traced_graph, config, layout.word_count), layout)


class GpuProgram:
    """Plans, generates and compiles a traced step. An instance is a `polymlp.programs.Program`.

    Attributes:
        verified_modes: those in which it has matched NumPy. True stands for several replicas.
    """

    def __init__(self, traced_graph: TracedGraph, options: CompileOptions) -> None:
        self._gpu, self.verified_modes = options.gpu, set[bool]()
        module = generate_module(traced_graph, options.config)
        self._plan: ExecutionPlan = module.plan
        self._launcher: Launcher[Any]
        if isinstance(module, ResidentModule):
            self._launcher = ResidentLauncher(self._gpu, module)
        else:
            self._launcher = PhasedLauncher(self._gpu, module)

    def __call__(self, state: list[Array], batches: Batches) -> StepResult:
        gpu, xp = self._gpu, self._gpu.xp
        outputs = [
            xp.empty(batches.replica_shape + resolve_shape(shape, batches.n_rows), dtype)
            for shape, dtype in self._plan.traced_graph.outputs
        ]
        # The kernels receive only addresses, so these arrays must remain referenced until the
        # workspace is released.
        new_state, copy_endpoints = self._prepare_state_copies(state, batches)
        order = None if batches.order is None else xp.ascontiguousarray(batches.order, np.int32)
        scalars = xp.asarray(pack_replica_scalars(batches))

        header = Header(
            order=locate_order(order),
            scalars=locate_replicas(scalars, True),
            rows_per_epoch=batches.n_rows // batches.epoch_count,
            epoch_count=batches.epoch_count,
            returns_epoch_states=batches.returns_epoch_states,
        )
        words = [*header, *collect_replica_arguments(batches, outputs)]
        words += [locate_replicas(*endpoint) for endpoint in copy_endpoints]
        arguments = make_argument_blocks(words, batches)

        with gpu.acquire_workspace(self._plan.workspace_bytes, arguments) as workspaces:
            self._launcher.launch_call(workspaces, batches)
        return new_state, outputs

    def _prepare_state_copies(
        self, state: list[Array], batches: Batches
    ) -> tuple[list[Array], list[tuple[Array, bool]]]:
        """Return the new state, and a source and a destination for each copied buffer.

        Each of those is an array, and whether it has the replica axis. The updated arrays of the
        new state are uninitialized until the call has run.
        """
        xp = self._gpu.xp
        new_state = list(state)
        epoch_shape = (batches.epoch_count,) if batches.returns_epoch_states else ()
        copy_endpoints = []
        for buffer in self._plan.copied_buffers:
            node = buffer.node
            is_constant = node.op is ops.CONSTANT_TENSOR
            array = node.get_constant_tensor() if is_constant else state[node.array_index]
            source = xp.ascontiguousarray(xp.asarray(array))
            destination = source  # A placeholder: only updated state is copied out.
            if node.op is ops.NEW_STATE:
                destination = xp.empty(epoch_shape + array.shape, array.dtype)
                new_state[node.array_index] = destination
            has_replica_axis = bool(batches.replica_count) and not is_constant
            copy_endpoints += [(source, has_replica_axis), (destination, has_replica_axis)]
        return new_state, copy_endpoints
