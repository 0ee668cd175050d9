"""What one member computes for one batch.

A batch is the input blocks of `modules.py`, with samples as rows. In training, they are followed by
the targets and the sample weights.
"""

from polymlp.nn.module import Context, NamedArrays, PureModule
from polymlp.programs import StepResult
from polymlp.steps import ModuleStep
from polymlp.training.objective import Objective
from polymlp.types import Array, Namespace, Scalars


class MemberOutputStep(ModuleStep):
    """Outputs the logits, with shape (samples, outputs)."""

    def __call__(
        self, xp: Namespace, state: list[Array], batch: list[Array], scalars: Scalars
    ) -> StepResult:
        blocks = [block.mT for block in batch]
        context = Context(self.device, scalars)
        z, _ = self.module.forward(xp, self.name_parameters(state), blocks, context)
        return state, [z.mT]


class MemberObjective(Objective):
    """The weighted mean loss."""

    def compute_gradients(
        self,
        xp: Namespace,
        module: PureModule,
        parameters: NamedArrays,
        batch: list[Array],
        context: Context,
    ) -> tuple[list[Array], NamedArrays]:
        """There are no outputs, because members are compared by their held-out errors."""
        _, gradients = self.compute_losses_and_gradients(xp, module, parameters, batch, context)
        return [], gradients

    def compute_losses_and_gradients(
        self,
        xp: Namespace,
        module: PureModule,
        parameters: NamedArrays,
        batch: list[Array],
        context: Context,
    ) -> tuple[Array, NamedArrays]:
        """Return the weighted losses, (samples,), and the gradients of their sum."""
        *blocks, y, sample_weights = batch
        z, saved = module.forward(xp, parameters, [block.mT for block in blocks], context)
        losses, δ = self.loss.value_and_delta(xp, self.output_activation, z, y.mT)
        weights = sample_weights * context.scalars["1/n"]
        _, gradients = module.backward(xp, parameters, saved, δ * weights, False)
        return losses * weights, gradients
