"""The images in a user's folder, and its splits."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from priming.core.console import warn
from priming.core.data.images import looks_like_image
from priming.core.errors import UserError
from priming.core.sampling import RECORD
from priming.core.train.run_folder import is_run_recipe

BANNERS = 8
"""A folder of shards may hold this many pictures that are not its data."""
HELD_OUT = "val|valid|validation|test|testing|eval"
SPLIT = r"(?i)(.*[-_ ])?({})([-_ ]?(set|data|images|\d+))?"
"""Such as `train`, `seg_test`, `training_set` or `val2017`."""


def choose_split(path: Path, held_out: bool) -> tuple[Path, bool]:
    """The folder to read, and whether it is held out. Splits taken for classes would leak test images."""
    folders = [Path(entry.path) for entry in entries(path) if entry.is_dir()]
    training = [f for f in folders if re.fullmatch(SPLIT.format("train|training"), f.name) and has_images(f)]
    if not training:
        return path, False
    others = sorted((f for f in folders if f not in training and has_images(f)), reverse=True)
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


def has_images(folder: Path, more_than: int = 0) -> bool:
    return folder.is_dir() and any(islice(image_names(folder), more_than, None))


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
    for entry in sorted(entries(folder), key=lambda entry: portable(entry.name)):
        if entry.is_dir():
            yield from image_names(Path(entry.path), f"{prefix}{entry.name}/", (*above, here))
        # A dangling link is listed so that it is reported. Opening a pipe or a device would hang.
        elif (entry.is_file() or not Path(entry.path).exists()) and looks_like_image(entry.path):
            yield prefix + entry.name


def portable(name: str) -> str:
    """The same text on every system: macOS stores accents apart from their letters."""
    return (
        name
        if name.isascii()
        else unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
    )


def choose_shards(path: Path, files: Iterable[Path], held_out: bool) -> tuple[str, list[Path], bool]:
    """A split's name, its shards, and whether it is held out. The words of a shard's path give its split."""
    splits: dict[str, list[Path]] = {}
    for file in sorted(files):
        words = re.split(r"[^a-z]+", file.relative_to(path).as_posix().lower())
        split = next((word for word in reversed(words) if re.fullmatch(f"train|dev|{HELD_OUT}", word)), "")
        splits.setdefault(split, []).append(file)
    unnamed = splits.pop("", [])
    # A name such as geneval_train.tar, among others that are named for their sources, makes no split.
    names = (file.relative_to(path).as_posix().lower() for file in splits.get("train", ()))
    if unnamed and any(re.search(r"(^|/)train|train([-_.]?\d|/)", name) for name in names):
        warn(f"{len(unnamed):,} shards belong to no known split, and are left out, such as {unnamed[0]}.")
    elif unnamed:
        splits["train"] = sorted(unnamed + splits.get("train", []))
    others = sorted(splits.keys() - {"train"}, reverse=True)  # Validation comes before test.
    split = others[0] if others and (held_out or "train" not in splits) else "train"
    name = f"{path} ({split})" if len(splits) > 1 else str(path)
    return name, splits.get(split, []), split != "train" and "train" in splits
