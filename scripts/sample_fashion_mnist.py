"""Rebuild the demo's images from Debian's dataset-fashion-mnist: the first 600 of each class."""

import gzip
from pathlib import Path

import numpy as np

SOURCE = Path("/usr/share/datasets/fashion-mnist")
TARGET = Path(__file__).parents[1] / "fedfit/demo/data/fashion-mnist.npz"


def read_idx(name, header_bytes):
    return np.frombuffer(
        gzip.decompress((SOURCE / name).read_bytes()), np.uint8, offset=header_bytes
    )


images = read_idx("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
labels = read_idx("train-labels-idx1-ubyte.gz", 8)
rows = np.concatenate([np.flatnonzero(labels == label)[:600] for label in range(10)])
np.savez_compressed(TARGET, x=images[rows], y=labels[rows])
