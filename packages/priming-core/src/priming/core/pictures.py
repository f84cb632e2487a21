"""Tensors as pictures to look at."""

import textwrap
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from priming.core.storage import atomic

CELL = 64
"""Smaller images are enlarged by a whole factor towards this size."""
GAP = 2
LINE = 15
"""The height of a line of a label, in pixels."""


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
    texts = [_typeset(label, max(1, height // LINE)) for label in labels]
    margin = max((int(font.getlength(line)) + 12 for lines, font in texts for line in lines), default=0)
    rows = -(-len(images) // columns)
    size = (margin + GAP + columns * (width + GAP), GAP + rows * (height + GAP))
    sheet = Image.new("RGB", size, "white")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        cell = to_picture(image).resize((width, height), Image.Resampling.NEAREST)
        sheet.paste(cell, (margin + GAP + column * (width + GAP), GAP + row * (height + GAP)))
    for row, (lines, font) in enumerate(texts):
        top = (row + 0.5) * (height + GAP) - (len(lines) - 1) * LINE / 2
        for number, line in enumerate(lines):
            ImageDraw.Draw(sheet).text((6, top + number * LINE), line, "black", font, "lm")
    with atomic(path) as temporary:
        sheet.save(temporary, "PNG")


def _typeset(label: str, most: int) -> tuple[list[str], ImageFont.FreeTypeFont | ImageFont.ImageFont]:
    """A label in up to `most` lines, and the installed font that has most of its letters."""
    lines = textwrap.wrap(" ".join(label.split()), 30, max_lines=most, placeholder="...")
    if label.isascii():
        return lines, ImageFont.load_default(13)
    letters, fonts = set(map(ord, label)), _fonts()
    return lines, ImageFont.truetype(max(fonts, key=lambda file: len(letters & fonts[file])), 13)


@cache
def _fonts() -> dict[str, frozenset[int]]:
    """The letters of each plain font that Matplotlib knows, starting with the one that it ships."""
    from matplotlib import font_manager

    plain = [f for f in font_manager.fontManager.ttflist if f.style == "normal" and f.weight == 400]
    files = [
        str(font_manager.findfont("DejaVu Sans")),
        *(f.fname for f in plain if "Last Resort" not in f.name),
    ]
    return {
        file: frozenset(font_manager.get_font(file).get_charmap()) for file in files if Path(file).exists()
    }
