"""Tensors as pictures to look at."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from priming.core.storage import atomic

CELL = 64
"""Smaller images are enlarged by a whole factor towards this size."""
GAP = 2


def to_bytes(images: Tensor) -> Tensor:
    """[0, 1] to uint8."""
    return (images.float().clamp(0, 1) * 255).round().to(torch.uint8)


def to_picture(image: Tensor) -> Image.Image:
    """From `[3, height, width]` in [0, 1]."""
    return Image.fromarray(to_bytes(image).permute(1, 2, 0).cpu().numpy())


def save_grid(path: Path, images: Tensor, columns: int, labels: Sequence[str] = ()) -> None:
    """Write `[n, 3, height, width]` in [0, 1] as a PNG, row by row, with each row's label to its left."""
    zoom = max(1, CELL // max(images.shape[-2:]))
    height, width = (zoom * side for side in images.shape[-2:])
    font = ImageFont.load_default(13)
    labels = [" ".join(label.split())[:24] for label in labels]
    margin = max((int(font.getlength(label)) + 12 for label in labels), default=0)
    rows = -(-len(images) // columns)
    size = (margin + GAP + columns * (width + GAP), GAP + rows * (height + GAP))
    sheet = Image.new("RGB", size, "white")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        cell = to_picture(image).resize((width, height), Image.Resampling.NEAREST)
        sheet.paste(cell, (margin + GAP + column * (width + GAP), GAP + row * (height + GAP)))
    for row, label in enumerate(labels):
        ImageDraw.Draw(sheet).text((6, (row + 0.5) * (height + GAP)), label, "black", font, "lm")
    with atomic(path) as temporary:
        sheet.save(temporary, "PNG")
