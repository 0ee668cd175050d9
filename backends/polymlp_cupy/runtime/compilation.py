"""The program of a step: compiled and verified, or uncompiled if either fails."""

import math
from importlib.metadata import version

from polymlp.programs import Batches, Program, StepFunction, StepResult
from polymlp.trace.graph import UntraceableError
from polymlp.trace.program import make_program_getter
from polymlp.types import Array
from polymlp.uncompiled import with_eager_fallback
from polymlp_cupy.runtime.device import Gpu
from polymlp_cupy.runtime.program import CompileOptions, GpuProgram
from polymlp_cupy.runtime.verification import verify_program
from polymlp_cupy.schedule.plan import ScheduleConfig

_MAX_CAUSE_LENGTH = 400  # A compiler's log can have thousands of lines.


def compile_step(gpu: Gpu, precision: str, step: StepFunction, fallback: Program) -> Program:
    """Return a program that compiles `step` on first use. It runs with or without replicas.

    A program never modifies its arguments, so `fallback` can repeat a call that has failed.
    """

    def get_options(batches: Batches) -> CompileOptions:
        base = gpu.tuning.replica_count_base
        replica_count = base ** int(math.log(batches.replica_count or 1, base))
        sm_count = max(1, gpu.sm_count // replica_count)
        config = ScheduleConfig(
            batches.size, precision, sm_count, gpu.max_shared_bytes, gpu.tuning, replica_count
        )
        return CompileOptions(gpu, config)

    get_program = make_program_getter(step, get_options, GpuProgram)

    def run_compiled(state: list[Array], batches: Batches) -> StepResult:
        mode = (batches.replica_count or 1) > 1
        try:
            program = get_program(state, batches)
            is_verified = mode in program.verified_modes
            if is_verified or verify_program(gpu.xp, program, step, precision, state, batches):
                is_verified = True
                program.verified_modes.add(mode)
            if is_verified and batches.exchange is None:
                return program(state, batches)
        except MemoryError, UntraceableError:
            raise
        except Exception as error:
            report = _format_report(error, gpu, precision, state, batches)
            raise UntraceableError(report) from error
        # A call that has joined an all-reduce cannot be repeated, so its errors are raised.
        return (program if is_verified else fallback)(state, batches)

    return with_eager_fallback(step, run_compiled, fallback, UntraceableError)


def _format_report(
    error: Exception, gpu: Gpu, precision: str, state: list[Array], batches: Batches
) -> str:
    """Return one line that completes the warning "running uncompiled, ...: cannot compile ..."."""
    cause = " ".join(f"{type(error).__name__}: {error}".split())[:_MAX_CAUSE_LENGTH]
    shapes = list(dict.fromkeys(array.shape for array in state))
    return (
        f"this step for the GPU ({cause}). Please report this bug, with the layers, loss and "
        f"optimizer, and: polymlp {version('polymlp')}, {gpu.description}, {state[0].dtype}, "
        f"precision {precision}, batch size {batches.size}, {batches.replica_count or 1} "
        f"network(s), state shapes {shapes}"
    )
