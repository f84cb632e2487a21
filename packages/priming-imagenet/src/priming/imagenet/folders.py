"""Image folders: their splits and their classes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from priming.core.data.folders import choose_split, entries, image_names, portable
from priming.core.data.image_cache import CachedImages, cache_images
from priming.core.errors import UserError

LAYOUTS = (
    "Accepted layouts: a folder of images; a folder of class folders of images; either of these inside "
    "train/, with val/ or test/ beside it; or Parquet or Arrow shards with an image column. "
    "Archives must be unpacked."
)
UNLABELLED = "all"
ILSVRC = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC")
"""Where the splits are in the challenge's own download."""


class Listing(NamedTuple):
    """Images that `cache(size, folder)` will decode. `folders` may name classes that have none."""

    name: str
    held_out: bool
    classes: list[str]
    labels: np.ndarray
    cache: Callable[[int, Path | None], CachedImages]
    folders: Sequence[str] = ()


def list_folder(path: Path, held_out: bool) -> Listing:
    if not path.is_dir():
        raise UserError(f"{path} is a file, not a folder. {LAYOUTS}")
    root, held_out = choose_split(next((path / x for x in ILSVRC if (path / x).is_dir()), path), held_out)
    runs = [
        (portable(owner), next(names), 1 + sum(1 for _ in names))
        for owner, names in groupby(image_names(root), lambda name: name.partition("/")[0] * ("/" in name))
    ]
    if not runs:
        raise UserError(f"There are no images in {root}. {LAYOUTS}")
    loose, inside = ([run for run in runs if bool(run[0]) == nested] for nested in (False, True))
    if loose and inside:
        raise UserError(
            f"{root} has images both at its top ({loose[0][1]}) and in folders ({inside[0][1]}), so their "
            f"classes are unclear. Move the {sum(run[2] for run in loose):,} at the top into a folder, "
            f"or out of it. {LAYOUTS}"
        )
    classes, numbers = np.unique([owner or UNLABELLED for owner, _, _ in runs], return_inverse=True)
    folders = [] if loose else [portable(entry.name) for entry in entries(root) if entry.is_dir()]
    labels, cache = (
        numbers.repeat([count for *_, count in runs]),
        partial(cache_images, root, partial(image_names, root)),
    )
    return Listing(str(root), held_out, classes.tolist(), labels, cache, folders)
