"""`MLPClassifier` and `MLPRegressor`, over `Network`.

base                    `BaseMLP`: the shared parameters, fitted attributes and `fit`
classifier, regressor   target encoding, losses and prediction methods
parameters              validation of the constructor's arguments
architecture            building the network, and checking that a warm start keeps it
standardizer            the scaling of inputs and targets, and when it is updated
coefficients            the weights as they apply to raw data
validation_split        the split for early stopping
solvers/                scikit-learn's Adam, SGD and L-BFGS
prediction              from raw X, through the network, to raw outputs
"""
