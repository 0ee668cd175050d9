"""Train 784-100-10 on Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017).

Debian's dataset-fashion-mnist package installs the four files in
/usr/share/datasets/fashion-mnist.
"""

import argparse
import gzip
import time
from pathlib import Path

import numpy as np

from polymlp import Adam, Network
from polymlp.schedules import Cosine


def read_idx(path):
    """Read a gzipped IDX file of uint8 values.

    Its header is the bytes 0, 0 and 8, the number of dimensions, and a big-endian int32 for each.
    """
    raw = gzip.decompress(path.read_bytes())
    if raw[:3] != b"\0\0\x08":
        raise ValueError(f"{path} is not an IDX file of uint8 values")
    dimension_count = raw[3]
    shape = np.frombuffer(raw, ">i4", count=dimension_count, offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * dimension_count).reshape(shape)


def load_split(directory, split):
    """Return the flattened images, scaled to [0, 1], and the labels of "train" or "t10k"."""
    images = read_idx(directory / f"{split}-images-idx3-ubyte.gz")
    labels = read_idx(directory / f"{split}-labels-idx1-ubyte.gz")
    return images.reshape(len(images), -1) / np.float32(255), labels


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="contains the four .gz files")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    X, y = load_split(args.directory, "train")
    X_test, y_test = load_split(args.directory, "t10k")

    net = Network.from_sizes(
        [784, 100, 10],
        "relu",
        "softmax",
        backend=args.backend,
        seed=args.seed,
        precision=args.precision,
    )
    start = time.perf_counter()
    net.fit(X, y, optimizer=Adam(2e-3), epochs=20, batch_size=200, schedule=Cosine(20))
    seconds = time.perf_counter() - start
    accuracy = (net.predict(X_test).argmax(axis=1) == y_test).mean()
    print(f"Test accuracy: {accuracy:.1%} after 20 epochs in {seconds:.1f} s on {net.backend.name}")
