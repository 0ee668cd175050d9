"""`fit_networks`: many networks that train as the replicas of one program.

Each network gets the parts of its own `fit`. Networks with the same program then form groups, and
the training loop runs each group as one model, whose arrays have a replica axis.

api            `fit_networks`, which prepares each network's fit
arguments      `PerNetwork`, and the checks on the list of networks
inputs         validates each distinct array once
replica        one network's fit, and what determines its program
scheduling     forms the groups, and runs them until every network has finished
group          the stacked state of a group, and its delivery to the networks' own callbacks
batches        a group's row orders, data and scalars
monitor        a group's losses and metrics
progress       one progress bar for all networks
"""

from polymlp.replicas.api import fit_networks
from polymlp.replicas.arguments import PerNetwork

__all__ = ["PerNetwork", "fit_networks"]
