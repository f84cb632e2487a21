"""Labelled images: the user's folders, and the packaged Fashion-MNIST sample."""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from priming.core.console import say, warn
from priming.core.data.dataset import Batch, Dataset
from priming.core.data.image_cache import cache_images
from priming.core.data.images import looks_like_image
from priming.core.errors import UserError
from priming.core.sampling import RECORD
from priming.core.train.run_folder import is_run_recipe

LAYOUTS = (
    "Accepted layouts: a folder of images; a folder of class folders of images; "
    "or either of these inside train/, with val/ or test/ beside it."
)
HELD_OUT = "val|valid|validation|test|testing|eval"
SPLIT = r"(?i)(.*[-_ ])?({})([-_ ]?(set|data|images|\d+))?"
"""Such as `train`, `seg_test`, `training_set` or `val2017`."""
UNLABELLED = "all"
FASHION = Path(__file__).parent / "fashion"
FASHION_CLASSES = [
    *("t-shirt", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
]


class LabelledImages(Dataset):
    """Sample i is `pixels[rows[i]]`, uint8 `[size, size, 3]`, of the class `classes[groups[i]]`."""

    def __init__(
        self,
        name: str,
        held_out: bool,
        classes: list[str],
        labels: np.ndarray,
        pixels: np.ndarray,
        rows: np.ndarray,
        content: bytes,
    ) -> None:
        self.name, self.classes, self.groups, self.pixels, self.rows = name, classes, labels, pixels, rows
        self.held_out = held_out
        identity = json.dumps(classes).encode() + labels.astype("<i8").tobytes() + content
        self.fingerprint = hashlib.sha256(identity).hexdigest()[:16]

    def load(self, indices: np.ndarray) -> Batch:
        images = torch.from_numpy(self.pixels[self.rows[indices]]).permute(0, 3, 1, 2)
        return Batch(images, torch.from_numpy(self.groups[indices]).long())


def open_fashion(size: int, held_out: bool) -> LabelledImages:
    """The packaged sheets have a column of 28 px images for each class. They are padded to 32 px."""
    file = FASHION / ("held-out.webp" if held_out else "train.webp")
    with Image.open(file) as sheet:
        cells = np.asarray(sheet.convert("L")).reshape(-1, 28, len(FASHION_CLASSES), 28)
    images = np.pad(cells.swapaxes(1, 2).reshape(-1, 28, 28), ((0, 0), (2, 2), (2, 2)))
    if size != 32:
        images = np.array([Image.fromarray(x).resize((size, size), Image.Resampling.BICUBIC) for x in images])
    rows = np.arange(len(images))
    name = "Fashion-MNIST " + ("test images" if held_out else "training images")
    pixels = np.broadcast_to(images[..., None], (*images.shape, 3))
    return LabelledImages(
        name, held_out, FASHION_CLASSES, rows % len(FASHION_CLASSES), pixels, rows, file.read_bytes()
    )


def open_folder(path: Path, size: int, held_out: bool, cache: Path | None) -> LabelledImages:
    if not path.is_dir():
        problem = "is a file, not a folder" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. {LAYOUTS}")
    root, held_out = _choose_split(path, held_out)
    names = sorted(_image_names(root), key=lambda name: _portable(name).split("/"))
    if not names:
        raise UserError(f"There are no images in {root}. {LAYOUTS}")
    loose = [name for name in names if "/" not in name]
    if 0 < len(loose) < len(names):
        inside = next(name for name in names if "/" in name)
        raise UserError(
            f"{root} has images both at its top ({loose[0]}) and in folders ({inside}), so their classes are "
            f"unclear. Move the {len(loose):,} at the top into a folder, or out of it. {LAYOUTS}"
        )
    pixels, rows, checksums = cache_images(root, names, size, cache)
    usable = np.flatnonzero(rows >= 0)
    if not len(usable):
        raise UserError(f"None of the {len(names):,} images in {root} can be read.")
    owners = [UNLABELLED if loose else _portable(names[i].partition("/")[0]) for i in usable]
    classes = sorted(set(owners))
    if not loose and (
        empty := sorted({_portable(e.name) for e in _entries(root) if e.is_dir()} - {*classes})
    ):
        warn(f"These folders hold no usable image, and are not classes: {', '.join(empty)}")
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers[owner] for owner in owners])
    if not loose:
        say(f"{len(classes):,} classes in {root}: {', '.join(classes[:12])}{', ...' * (len(classes) > 12)}")
    return LabelledImages(
        str(root), held_out, classes, labels, pixels, rows[usable], checksums[usable].tobytes()
    )


def _choose_split(path: Path, held_out: bool) -> tuple[Path, bool]:
    """The folder to read, and whether it is held out. Splits taken for classes would leak test images."""
    folders = [Path(entry.path) for entry in _entries(path) if entry.is_dir()]
    training = [f for f in folders if re.fullmatch(SPLIT.format("train|training"), f.name) and _has_images(f)]
    if not training:
        return path, False
    others = sorted((f for f in folders if f not in training and _has_images(f)), reverse=True)
    splits = [f for f in others if re.fullmatch(SPLIT.format(HELD_OUT), f.name)]
    nested = any("/" in name for name in _image_names(training[0]))
    if not splits and not nested and len(others + training) > 1:  # Among classes, a train is a vehicle.
        return path, False
    if len(training) > 1 or (others and not splits):
        raise UserError(
            f"It is unclear whether {training[0]} is a class or the training split. "
            "If it is the split, give it as --data. If it is a class, move its images out of its subfolders."
        )
    return (splits[0], True) if held_out and splits else (training[0], False)


def _has_images(folder: Path) -> bool:
    return any(_image_names(folder))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """Without what systems and tools leave behind, such as `._photo.jpg` and `.ipynb_checkpoints`."""
    litter = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
    with os.scandir(folder) as entries:
        return [entry for entry in entries if not entry.name.startswith(".") and entry.name not in litter]


def _image_names(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Paths from the root, at any depth. Links are followed, except round in a circle."""
    here = folder.resolve()
    # What Priming wrote is never data, even if --out lies inside --data.
    if here in above or is_run_recipe(folder / "recipe.toml") or (above and (folder / RECORD).is_file()):
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _image_names(Path(entry.path), f"{prefix}{entry.name}/", (*above, here))
        # A dangling link is listed so that it is reported. Opening a pipe or a device would hang.
        elif (entry.is_file() or not Path(entry.path).exists()) and looks_like_image(Path(entry.path)):
            yield prefix + entry.name


def _portable(name: str) -> str:
    """The same text on every system: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
