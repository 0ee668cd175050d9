"""scikit-learn's three solvers, over `Network`'s training loop and gradients.

interface      the configuration, inputs and state that every solver takes
stochastic     Adam and SGD, with scikit-learn's stopping rule
update_rules   scikit-learn's variants of the optimizers, and its learning rate schedules
lbfgs          L-BFGS, with SciPy's stopping rule
convergence    the warnings for a fit that other settings would clearly improve
"""
