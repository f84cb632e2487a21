"""Rebuild the demo's packaged images from Fashion-MNIST's four .gz files.

    python tools/pack_fashion.py /usr/share/datasets/fashion-mnist    # Debian's dataset-fashion-mnist

Each sheet is a lossless WebP with one column for each class, holding that class's first images in order.
"""

import gzip
from pathlib import Path

import numpy as np
import typer
from PIL import Image

from priming.imagenet.data import FASHION

SHEETS = {"train.webp": ("train", 500), "held-out.webp": ("t10k", 200)}


def main(source: Path) -> None:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((source / name).read_bytes()), np.uint8, offset=header)

    for name, (split, each) in SHEETS.items():
        images = read(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read(f"{split}-labels-idx1-ubyte.gz", 8)
        columns = [images[labels == label][:each].reshape(-1, 28) for label in range(10)]
        Image.fromarray(np.hstack(columns)).save(FASHION / name, lossless=True, quality=100, method=6)


if __name__ == "__main__":
    typer.run(main)
