"""The demo's data: Fashion-MNIST garments, dyed in the colour that the caption names."""

from itertools import product

import numpy as np

from priming.core.data import fashion
from priming.t2i.data.pairs import Pairs, caption_key, digest

COLOURS = {
    "red": (255, 40, 40),
    "green": (40, 255, 40),
    "blue": (50, 90, 255),
    "yellow": (255, 235, 30),
    "purple": (190, 50, 255),
    "white": (255, 255, 255),
}
GARMENTS = ("t-shirt", "trouser", "dress", "sneaker", "bag", "ankle boot")
"""The classes that can be told apart with confidence, so that a sample can be checked."""
WITHHELD = tuple(zip(COLOURS, GARMENTS, strict=True))
"""Training never sees these combinations."""
WORDINGS = ("a {} {}", "{} {}", "a photo of a {} {}")
EXAMPLES = tuple(
    WORDINGS[0].format(colour, GARMENTS[(row + shift) % len(GARMENTS)])
    for shift in (2, 0)
    for row, colour in enumerate(COLOURS)
)
"""Six prompts that training sees, and the six that it does not."""


class Garments(Pairs):
    """A training image comes in every colour and wording. A held-out one comes once, in any combination."""

    def __init__(self, size: int, held_out: bool) -> None:
        self.name = f"dyed Fashion-MNIST {'test' if held_out else 'training'} images"
        self.held_out = held_out
        self.grey = fashion.read_fashion(size, held_out).reshape(-1, len(fashion.CLASSES), size, size)
        wordings = WORDINGS[:1] if held_out else WORDINGS
        self.kinds = [k for k in product(wordings, COLOURS, GARMENTS) if held_out or k[1:] not in WITHHELD]
        keys = np.array([caption_key(self.caption(kind)) for kind in range(len(self.kinds))], np.uint64)
        self.keys = np.tile(keys, len(self.grey) // len(COLOURS) if held_out else len(self.grey))
        self.fingerprint = digest(fashion.fashion_file(held_out).read_bytes(), keys)

    def caption(self, index: int) -> str:
        wording, colour, garment = self.kinds[index % len(self.kinds)]
        return wording.format(colour, garment)

    def image(self, index: int) -> np.ndarray:
        row, kind = divmod(index, len(self.kinds))
        _, colour, garment = self.kinds[kind]
        if self.held_out:
            row = row * len(COLOURS) + list(COLOURS).index(colour)
        grey = self.grey[row, fashion.CLASSES.index(garment), :, :, None]
        return (grey * np.array(COLOURS[colour], np.uint16) // 255).astype(np.uint8)
