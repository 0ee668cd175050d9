"""The tabular estimators' ensemble: small networks that train together, as replicas of one step.

config         sizes, the kinds of member, and the schedule of the rates
members        each member's kind, fold and random generator
modules        one member as a composition of modules, with embeddings as its first layer
initializers   the initial parameters
tasks          classification and regression: targets, losses and error metrics
steps          the objective and the prediction step
optimizer      Adam with a running average of the parameters
intervals      the steps between evaluations, and the deadline
batches        each member's order of the rows outside its fold
validation     the outputs and errors of members on their held-out rows
selection      the best checkpoints, when to stop a member, and the weights of the kinds
importance     permutation importances
training       the state that `training.loop` runs on, which ties these together
model          a trained ensemble, and prediction
"""

from polymlp.ensemble.config import EnsembleConfig
from polymlp.ensemble.model import Ensemble
from polymlp.ensemble.tasks import ClassificationTask, RegressionTask, Task
from polymlp.ensemble.training import EnsembleTrainer
from polymlp.ensemble.validation import ValidationSet

__all__ = [
    "ClassificationTask",
    "Ensemble",
    "EnsembleConfig",
    "EnsembleTrainer",
    "RegressionTask",
    "Task",
    "ValidationSet",
]
