"""Image folders: their splits and their classes."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from priming.core.data.image_cache import CachedImages, cache_images
from priming.core.data.images import looks_like_image
from priming.core.errors import UserError
from priming.core.sampling import RECORD
from priming.core.train.run_folder import is_run_recipe

LAYOUTS = (
    "Accepted layouts: a folder of images; a folder of class folders of images; either of these inside "
    "train/, with val/ or test/ beside it; or Parquet or Arrow shards with an image column. "
    "Archives must be unpacked."
)
HELD_OUT = "val|valid|validation|test|testing|eval"
SPLIT = r"(?i)(.*[-_ ])?({})([-_ ]?(set|data|images|\d+))?"
"""Such as `train`, `seg_test`, `training_set` or `val2017`."""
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
    root, held_out = _choose_split(next((path / x for x in ILSVRC if (path / x).is_dir()), path), held_out)
    runs = [
        (_portable(owner), next(names), 1 + sum(1 for _ in names))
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
    folders = [] if loose else [_portable(entry.name) for entry in entries(root) if entry.is_dir()]
    labels, cache = (
        numbers.repeat([count for *_, count in runs]),
        partial(cache_images, root, partial(image_names, root)),
    )
    return Listing(str(root), held_out, classes.tolist(), labels, cache, folders)


def _choose_split(path: Path, held_out: bool) -> tuple[Path, bool]:
    """The folder to read, and whether it is held out. Splits taken for classes would leak test images."""
    folders = [Path(entry.path) for entry in entries(path) if entry.is_dir()]
    training = [f for f in folders if re.fullmatch(SPLIT.format("train|training"), f.name) and _has_images(f)]
    if not training:
        return path, False
    others = sorted((f for f in folders if f not in training and _has_images(f)), reverse=True)
    splits = [f for f in others if re.fullmatch(SPLIT.format(HELD_OUT), f.name)]
    nested = any("/" in name for name in image_names(training[0]))
    if not splits and not nested and len(others + training) > 1:  # Among classes, a train is a vehicle.
        return path, False
    if len(training) > 1 or (others and not splits):
        raise UserError(
            f"It is unclear whether {training[0]} is a class or the training split. "
            "If it is the split, give it as --data. If it is a class, move its images out of its subfolders."
        )
    return (splits[0], True) if held_out and splits else (training[0], False)


def _has_images(folder: Path) -> bool:
    return any(image_names(folder))


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """Without what systems and tools leave behind, such as `._photo.jpg` and `.ipynb_checkpoints`."""
    litter = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
    with os.scandir(folder) as entries:
        return [entry for entry in entries if not entry.name.startswith(".") and entry.name not in litter]


def image_names(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Paths from the root, at any depth, in order. Links are followed, except round in a circle."""
    here = folder.resolve()
    # What Priming wrote is never data, even if --out lies inside --data.
    if here in above or is_run_recipe(folder / "recipe.toml") or (above and (folder / RECORD).is_file()):
        return
    for entry in sorted(entries(folder), key=lambda entry: _portable(entry.name)):
        if entry.is_dir():
            yield from image_names(Path(entry.path), f"{prefix}{entry.name}/", (*above, here))
        # A dangling link is listed so that it is reported. Opening a pipe or a device would hang.
        elif (entry.is_file() or not Path(entry.path).exists()) and looks_like_image(entry.path):
            yield prefix + entry.name


def _portable(name: str) -> str:
    """The same text on every system: macOS stores accents apart from their letters."""
    return (
        name
        if name.isascii()
        else unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
    )
