"""Writing samples to a folder."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from priming.core.console import progress, say
from priming.core.data.prefetch import prefetch
from priming.core.errors import UserError
from priming.core.pictures import to_picture
from priming.core.storage import write_text

RECORD = "samples.json"


def claim_folder(out: Path | None, record: dict[str, Any]) -> Path:
    """A folder for the samples that `record` describes. Only the very same samples are ever written over."""
    text = json.dumps(record, indent=2) + "\n"

    def available(folder: Path) -> bool:
        if (folder / RECORD).is_file():
            return (folder / RECORD).read_bytes().decode(errors="replace").split() == text.split()
        return not any(any(folder.glob(name)) for name in ("grid.png", "samples.npy", "images/*"))

    if out is None:
        out = next(filter(available, (Path("samples") / f"{n:03d}" for n in itertools.count(1))))
    elif not available(out := out.expanduser()):
        raise UserError(f"{out} already holds other samples. Nothing was changed. Use another --out.")
    write_text(out / RECORD, text)
    return out


def write_images(
    folder: Path, batches: Iterable[Tensor], captions: Sequence[str], keep: int | Sequence[int]
) -> Tensor:
    """Write `images/NUMBER-caption.png` for each caption as the batches come.

    Returns the first `keep` images, or those with these numbers.
    """
    (folder / "images").mkdir(exist_ok=True)
    wanted = range(min(keep, len(captions))) if isinstance(keep, int) else keep
    kept: dict[int, Tensor] = {}

    def write(item: tuple[int, Tensor]) -> Tensor:
        index, image = item
        slug = re.sub(r"\W+", "-", captions[index])[:48].strip("-")
        to_picture(image).save(folder / "images" / f"{index:06d}-{slug}.png")
        return image

    images = enumerate(image for batch in batches for image in batch.cpu())
    with progress("Sampling", len(captions)) as advance:
        for index, image in enumerate(prefetch(write, images, min(8, os.cpu_count() or 1))):
            if index in wanted:
                kept[index] = image.clone()  # A view would hold on to its whole batch.
            advance()
    say(f"Wrote {len(captions):,} images to {folder / 'images'}")
    return torch.stack([kept[index] for index in wanted])
