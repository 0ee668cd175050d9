"""A backend that enforces the array API standard."""

import array_api_strict
import numpy as np

import polymlp


class StrictBackend(polymlp.Backend):
    """Provides only the array API standard, on a device that forbids conversion to NumPy."""

    name = "strict"
    arrays = "array_api_strict"
    xp = array_api_strict
    device = array_api_strict.Device("device1")

    def to_numpy(self, array):
        return np.asarray(array.to_device(array_api_strict.Device("CPU_DEVICE")))
