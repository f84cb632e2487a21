"""Labelled images: the user's folders, and the packaged Fashion-MNIST sample."""

import hashlib
import json
import os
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
HELD_OUT = ("val", "valid", "validation", "test")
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
        classes: list[str],
        labels: np.ndarray,
        pixels: np.ndarray,
        rows: np.ndarray,
        content: bytes,
    ) -> None:
        self.name, self.classes, self.groups, self.pixels, self.rows = name, classes, labels, pixels, rows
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
    return LabelledImages(name, FASHION_CLASSES, rows % len(FASHION_CLASSES), pixels, rows, file.read_bytes())


def open_folder(path: Path, size: int, held_out: bool, cache: Path | None) -> LabelledImages:
    if not path.is_dir():
        problem = "is a file, not a folder" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. {LAYOUTS}")
    root = _choose_split(path, held_out)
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
    return LabelledImages(str(root), classes, labels, pixels, rows[usable], checksums[usable].tobytes())


def _choose_split(path: Path, held_out: bool) -> Path:
    """Taking train/ and test/ for two classes would be wrong, and would train on the test images."""
    folders = {entry.name.lower(): Path(entry.path) for entry in _entries(path) if entry.is_dir()}
    splits = [folders[name] for name in HELD_OUT if name in folders]
    training = folders.get("train") or folders.get("training")
    if training is None or (len(folders) > 1 and not splits):  # Among other classes, a train is a vehicle.
        return path
    chosen = splits[0] if held_out and splits else training
    say(f"Using {chosen}")
    return chosen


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
