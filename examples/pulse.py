"""The difference of two step functions is a pulse. Sums of pulses approximate any curve."""

import numpy as np

from polymlp import Perceptron

step_at_1, step_at_3 = Perceptron(1), Perceptron(1)
step_at_1.W, step_at_1.b = 1, -1  # outputs 1 where x − 1 > 0
step_at_3.W, step_at_3.b = 1, -3  # outputs 1 where x − 3 > 0

x = np.arange(0.25, 4, 0.5)
print("x    ", x)
print("pulse", step_at_1.predict(x) - step_at_3.predict(x))
