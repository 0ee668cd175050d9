"""One tanh layer fits a cosine. Linear layers cannot, because W₂(W₁x) = (W₂W₁)x is linear."""

import numpy as np

from polymlp import Adam, Network
from polymlp.schedules import Cosine

x = np.linspace(-3, 3, 256)
y = np.cos(2 * x)

networks = {
    "one tanh layer": Network.from_sizes([1, 32, 1], "tanh", seed=0),
    "four linear layers": Network.from_sizes([1, 32, 32, 32, 1], "identity", seed=0),
}
for name, net in networks.items():
    net.fit(x, y, optimizer=Adam(0.02), epochs=500, batch_size=16, schedule=Cosine(500))
    r2 = 1 - np.mean((net.predict(x)[:, 0] - y) ** 2) / y.var()
    print(f"{name}: R² = {r2:z.2f}")
