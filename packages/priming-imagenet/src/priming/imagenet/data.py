"""Labelled images: the user's folders or shards, and the packaged Fashion-MNIST sample."""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from priming.core.console import first_few, say, warn
from priming.core.data import fashion
from priming.core.data.dataset import Batch, Dataset
from priming.core.data.folders import BANNERS, has_images
from priming.core.errors import UserError
from priming.imagenet.folders import LAYOUTS, Listing, list_folder
from priming.imagenet.shards import list_shards

FASHION = fashion.FASHION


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
        return Batch(images, self.conditions(indices))

    def conditions(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(self.groups[indices]).long()


def open_fashion(size: int, held_out: bool) -> LabelledImages:
    images, content = fashion.read_fashion(size, held_out), fashion.fashion_file(held_out).read_bytes()
    rows = np.arange(len(images))
    name = "Fashion-MNIST " + ("test images" if held_out else "training images")
    pixels = np.broadcast_to(images[..., None], (*images.shape, 3))
    return LabelledImages(name, held_out, fashion.CLASSES, rows % len(fashion.CLASSES), pixels, rows, content)


def list_images(path: Path, held_out: bool) -> Listing:
    """What a path holds, without decoding any of it."""
    if not path.exists():
        raise UserError(f"{path} does not exist. {LAYOUTS}")
    # A folder of shards may have a banner, and a folder of images a stray table. The larger is the data.
    try:
        shards = list_shards(path, held_out=False)
    except UserError:
        if not has_images(path, more_than=BANNERS):
            raise
        shards = None
    if shards and has_images(path, more_than=len(shards.labels)):
        warn(f"{path} has more image files than rows in shards, so the shards are left out.")
        shards = None
    return (held_out and shards and list_shards(path, held_out)) or shards or list_folder(path, held_out)


def open_images(path: Path, size: int, held_out: bool, cache: Path | None) -> LabelledImages:
    listing = list_images(path, held_out)
    pixels, rows, checksums = listing.cache(size, cache)
    if len(rows) != len(listing.labels):
        raise UserError(f"{listing.name} changed while it was being read. Try again.")
    if not (usable := rows >= 0).any():
        raise UserError(f"None of the {len(rows):,} images in {listing.name} can be read.")
    present, labels = np.unique(listing.labels[usable], return_inverse=True)
    classes = [listing.classes[label] for label in present]
    if empty := sorted({*listing.classes, *listing.folders} - {*classes}):
        warn(f"These hold no usable image, and are not classes: {first_few(empty)}")
    if len(classes) > 1:
        say(f"{len(classes):,} classes in {listing.name}: {first_few(classes)}")
    content = checksums[usable].tobytes()
    return LabelledImages(listing.name, listing.held_out, classes, labels, pixels, rows[usable], content)


def blank_images(name: str, classes: list[str], labels: np.ndarray, size: int) -> LabelledImages:
    """A data set's outline, in which every image is black."""
    pixels = np.zeros((1, size, size, 3), np.uint8)
    return LabelledImages(name, False, classes, labels, pixels, np.zeros(len(labels), np.uint8), b"")
