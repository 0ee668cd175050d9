"""Fit an image with sine layers and with ReLU layers, and save a picture of both."""

import sys

import matplotlib.pyplot as plt
import numpy as np

from polymlp import Adam, Network, schedules

rows, columns = np.mgrid[-1:1:64j, -1:1:64j]
coordinates = np.column_stack([rows.ravel(), columns.ravel()])
pixels = np.cos(20 * (rows**2 + columns**2)).ravel()

images = {"target": pixels}
for activation in "sine", "relu":
    net = Network.from_sizes([2, 96, 96, 1], activation, seed=0)
    net.fit(coordinates, pixels, optimizer=Adam(0.01), epochs=60, schedule=schedules.Cosine(60))
    image = net.predict(coordinates)[:, 0]
    title = f"{activation}: squared error {np.mean((image - pixels) ** 2):.4f}"
    images[title] = image
    print(title)

figure, all_axes = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
for axes, (title, image) in zip(all_axes, images.items()):
    axes.imshow(image.reshape(rows.shape), cmap="gray", vmin=-1, vmax=1, interpolation="nearest")
    axes.set_title(title)
    axes.set_axis_off()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "siren.png", dpi=80)
