"""The packaged sample of Fashion-MNIST, which the demos train on."""

from pathlib import Path

import numpy as np
from PIL import Image

FASHION = Path(__file__).parent / "garments"
CLASSES = [
    *("t-shirt", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
]


def fashion_file(held_out: bool) -> Path:
    """A sheet with a column of 28 px images for each class."""
    return FASHION / ("held-out.webp" if held_out else "train.webp")


def read_fashion(size: int, held_out: bool) -> np.ndarray:
    """Grey uint8 images `[n, size, size]`, which take the classes in turn. They are first padded to 32 px."""
    with Image.open(fashion_file(held_out)) as sheet:
        cells = np.asarray(sheet.convert("L")).reshape(-1, 28, len(CLASSES), 28)
    images = np.pad(cells.swapaxes(1, 2).reshape(-1, 28, 28), ((0, 0), (2, 2), (2, 2)))
    if size == 32:
        return images
    return np.array([Image.fromarray(x).resize((size, size), Image.Resampling.BICUBIC) for x in images])
