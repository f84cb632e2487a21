"""Labelled images in Parquet or Arrow shards, as the Hugging Face Hub and `datasets` keep them."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from priming.core.console import warn
from priming.core.data.folders import choose_shards, entries
from priming.core.data.image_cache import cache_source, file_key
from priming.core.data.images import Stored
from priming.core.errors import UserError
from priming.imagenet import names
from priming.imagenet.folders import UNLABELLED, Listing

SUFFIXES = (".parquet", ".arrow")
IMAGE_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp")
LABEL_COLUMNS = ("label", "labels", "fine_label", "cls", "class")
DEPTH = 4
ROWS = 64


def list_shards(path: Path, held_out: bool) -> Listing | None:
    """`None` if the path holds no shards of images."""
    name, files, held_out = choose_shards(path, _find(path, DEPTH), held_out)
    files = [file for file in files if _columns(file)[0]]
    if not files:
        return None
    _check_one_set(files)
    values = [_labels(file) for file in files]
    classes, labels = _classes(np.concatenate(values), _columns(files[0])[2])
    if not len(labels):
        raise UserError(f"The shards in {name} have no rows.")
    if not (kept := labels >= 0).all():
        warn(f"{(~kept).sum():,} rows of {name} have no label, and are left out.")
    keys = [
        np.uint64(file_key(f.parent, f.name)) + np.arange(len(v), dtype=np.uint64)
        for f, v in zip(files, values, strict=True)
    ]

    def read(wanted: np.ndarray) -> Iterator[tuple[int, str, Stored]]:
        mask = kept.copy()
        mask[kept] = wanted
        for file, own, part in zip(
            files, keys, np.split(mask, np.cumsum([len(k) for k in keys])), strict=False
        ):
            for row, cell in enumerate(_cells(file, _columns(file)[0]) if part.any() else ()):
                if part[row]:
                    yield own[row], f"{file}, row {row}", _image(cell, file)

    return Listing(
        name,
        held_out,
        classes,
        labels[kept],
        partial(cache_source, path / ("held-out" if held_out else "train"), np.concatenate(keys)[kept], read),
    )


def _find(path: Path, depth: int) -> Iterator[Path]:
    if path.is_file():
        yield from [path] * (path.suffix in SUFFIXES)
        return
    found = entries(path) if path.is_dir() else []
    # `datasets` leaves the results of `map` beside the data, as cache-*.arrow.
    yield from (
        Path(e.path)
        for e in found
        if e.name.endswith(SUFFIXES) and not e.name.startswith("cache-") and e.is_file()
    )
    folders = [Path(entry.path) for entry in found if entry.is_dir()]
    if depth and len(folders) < 100:  # More are class folders, which are slow to search.
        for folder in folders:
            yield from _find(folder, depth - 1)


def _check_one_set(files: list[Path]) -> None:
    if other := next((file for file in files if file.parent != files[0].parent), None):
        raise UserError(
            f"There are shards in both {files[0].parent} and {other.parent}. Give one of them as --data."
        )
    totals = Counter(int(match[1]) for file in files if (match := re.search(r"\d-of-(\d+)", file.name)))
    if len(totals) == 1 and totals.total() < (total := max(totals)):
        warn(f"Only {totals.total():,} of {total:,} shards are in {files[0].parent}.")


@contextmanager
def _reading(file: Path) -> Iterator[Any]:
    """A Parquet file, or a reader of an Arrow file's batches."""
    import pyarrow as pa
    from pyarrow import parquet

    try:
        if file.suffix == ".parquet":
            with parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
                yield table
            return
        with pa.memory_map(str(file)) as source:
            source.seek(8 if source.read(6) == b"ARROW1" else 0)  # The file format wraps the stream format.
            yield pa.ipc.open_stream(source)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"The shard {file} is damaged or incomplete ({error}). Download it again.") from None


def _batches(file: Path, column: str) -> Iterator[Any]:
    with _reading(file) as table:
        for batch in table.iter_batches(ROWS, columns=[column]) if file.suffix == ".parquet" else table:
            yield getattr(batch[column], "storage", batch[column])


def _cells(file: Path, column: str) -> Iterator[Any]:
    return (cell for batch in _batches(file, column) for cell in batch)


def _columns(file: Path) -> tuple[str, str, list[str]]:
    """The columns of the images and of their labels, each "" if there is none, and the labels' names."""
    with _reading(file) as table:
        schema = table.schema_arrow if file.suffix == ".parquet" else table.schema
    features = (
        json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    )
    kinds = {name: feature.get("_type") for name, feature in features.items() if isinstance(feature, dict)}

    def column(usual: tuple[str, ...], kind: str) -> str:
        return next((n for n in (*usual, *(n for n in kinds if kinds[n] == kind)) if n in schema.names), "")

    image, label = column(IMAGE_COLUMNS, "Image"), column(LABEL_COLUMNS, "ClassLabel")
    if image and "string" in str(schema.field(image).type).partition("<")[0]:  # A table of file names.
        image = ""
    return image, label, features[label]["names"] if kinds.get(label) == "ClassLabel" else []


def _labels(file: Path) -> np.ndarray:
    """Numbers or names, with -1 or "" where there is none."""
    image, label, _ = _columns(file)
    if not label:
        with _reading(file) as table:
            count = table.metadata.num_rows if file.suffix == ".parquet" else sum(map(len, table))
        return np.full(count, -1)
    values = [value for batch in _batches(file, label) for value in batch.to_pylist()]
    if all(isinstance(value, int | None) for value in values):
        return np.array([-1 if value is None else value for value in values], int)
    if not all(isinstance(value, str | None) for value in values):
        raise UserError(
            f"In {file}, the column {label} must hold one whole number or one name for each {image}."
        )
    return np.array([value or "" for value in values], object)


def _classes(values: np.ndarray, known: list[str]) -> tuple[list[str], np.ndarray]:
    """The names of the classes that occur, and each row's place among them or -1."""
    labelled = (values != "") & (values != -1)
    if not labelled.any():
        return [UNLABELLED], np.zeros(len(values), int)
    present, places = np.unique(values[labelled], return_inverse=True)
    labels = np.full(len(values), -1)
    labels[labelled] = places
    if names.are_imagenet(known) or (not known and names.numbered_like_imagenet(present, len(values))):
        known = names.imagenet_classes()
    classes = [known[x] if not isinstance(x, str) and 0 <= x < len(known) else str(x) for x in present]
    repeated = {name for name, count in Counter(classes).items() if count > 1}
    return [
        f"{name} ({x})" if name in repeated else name for name, x in zip(classes, present, strict=True)
    ], labels


def _image(cell: Any, file: Path) -> Stored:
    """A file's content, alone or in a struct with its path, or nested lists of pixels."""
    if not cell.is_valid or not hasattr(cell.type, "value_type"):
        content = cell.as_py()
        if isinstance(content, dict) and content.get("bytes") is None and content.get("path"):
            raise UserError(
                f"{file} holds the paths of its images, and not the images. Give their folder as --data, "
                "or write the data set with save_to_disk, which embeds them."
            )
        content = content.get("bytes") if isinstance(content, dict) else content
        return content if isinstance(content, bytes) else b""
    values, shape = cell.values, [len(cell.values)]
    while hasattr(values.type, "value_type"):
        shape.append(len(values[0]))
        values = values.flatten()
    pixels = values.to_numpy(zero_copy_only=False)
    if (
        len(shape) not in (2, 3)
        or pixels.dtype.kind not in "iu"
        or not 0 <= pixels.min() <= pixels.max() <= 255
    ):
        raise UserError(
            f"The images in {file} are {pixels.dtype} arrays of shape {shape}, and not 8-bit pixels."
        )
    pixels = pixels.astype(np.uint8).reshape(shape)
    pixels = np.moveaxis(pixels, 0, 2) if len(shape) == 3 and shape[2] > 4 else pixels
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
