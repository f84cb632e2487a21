"""Images decoded once, into a file that is mapped into memory.

A cache is two files that only grow: `pixels` holds a uint8 `[size, size, 3]` row for each image, and `index`
a `RECORD` for each row. An image is known by its name, size and times, so a changed file gets a new row, and
an interrupted build goes on from where it was.
"""

import hashlib
import os
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from priming.core.console import progress, warn
from priming.core.data.images import Stored, decode
from priming.core.data.prefetch import prefetch
from priming.core.errors import UserError
from priming.core.storage import writing

VERSION = 1
RECORD = np.dtype([("key", "<u8"), ("crc", "<u4")])
CHUNK = 64
NAMED = 20
"""How many faulty files a warning names. A file beside the cache lists them all."""


class CachedImages(NamedTuple):
    """File i is `pixels[rows[i]]`, with checksum `checksums[i]`. Its row is -1 if it could not be read."""

    pixels: np.ndarray
    rows: np.ndarray
    checksums: np.ndarray


Source = Callable[[np.ndarray], Iterable[tuple[int, str, Stored]]]
"""Gives the key, a name for messages and the content of each image that a mask picks."""


def cache_images(
    root: Path, names: Callable[[], Iterable[str]], size: int, cache: Path | None = None
) -> CachedImages:
    """The images `root / name`. The names are listed twice and never held, as there may be millions."""

    def read(wanted: np.ndarray) -> Iterator[tuple[int, str, Stored]]:
        return ((file_key(root, name), str(root / name), root / name) for name in compress(names(), wanted))

    return cache_source(
        root, np.fromiter((file_key(root, name) for name in names()), np.uint64), read, size, cache
    )


def cache_source(root: Path, keys: np.ndarray, read: Source, size: int, cache: Path | None) -> CachedImages:
    """The images with these `keys` at `size` pixels, decoding only those that the cache of `root` lacks."""
    digest = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:16]
    folder = (cache or user_cache_path("priming")) / f"images-v{VERSION}" / f"{digest}-{size}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds copies of pictures that may be private.
    with FileLock(folder / "lock"):
        index = _open(folder, 3 * size * size, keys)
        if (missing := _find(index, keys) < 0).any():
            _append(folder, read(missing), int(missing.sum()), size)
            index = np.fromfile(folder / "index", RECORD)
        rows = _find(index, keys)
        if not len(index):
            return CachedImages(np.empty((0, size, size, 3), np.uint8), rows, np.zeros(len(keys), np.uint32))
        pixels = np.memmap(folder / "pixels", np.uint8, "r", shape=(len(index), size, size, 3))
    return CachedImages(pixels, rows, index["crc"][rows])


def file_key(root: Path, name: str) -> int:
    try:
        stat = os.stat(f"{root}/{name}")  # noqa: PTH116 (a Path costs more than the call)
    except OSError:  # Decoding will report it.
        return 0
    # The change time also catches an edit that puts the size and the modification time back.
    identity = ascii((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return int.from_bytes(hashlib.blake2b(identity.encode(), digest_size=8).digest())


def _find(index: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The row of each key, or -1."""
    if not len(index):
        return np.full(len(keys), -1)
    order = np.argsort(index["key"])
    rows = order[np.searchsorted(index["key"][order], keys).clip(max=len(order) - 1)]
    return np.where(index["key"][rows] == keys, rows, -1)


def _open(folder: Path, row_bytes: int, keys: np.ndarray) -> np.ndarray:
    """The index, after cutting off what a killed build left half written."""
    files = {folder / "index": RECORD.itemsize, folder / "pixels": row_bytes}
    count = min(path.stat().st_size // width if path.exists() else 0 for path, width in files.items())
    index = np.fromfile(folder / "index", RECORD, count) if count else np.empty(0, RECORD)
    if 2 * np.isin(index["key"], keys).sum() < count:
        # Mostly out of date. New files leave the old ones whole for any job that has them mapped.
        index = index[:0]
        for path in files:
            path.unlink()
    for path, width in files.items():
        path.touch()
        if path.stat().st_size != len(index) * width:
            os.truncate(path, len(index) * width)
    return index


def _append(folder: Path, images: Iterable[tuple[int, str, Stored]], count: int, size: int) -> None:
    if (needed := count * 3 * size * size) > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"The cache of these images needs {needed / 1e9:,.1f} GB, and {folder} has "
            f"{free / 1e9:,.1f} GB free. Put it elsewhere with --set data.cache=FOLDER."
        )
    remaining = iter(images)
    chunks = iter(lambda: list(islice(remaining, CHUNK)), [])
    unreadable: list[str] = []
    odd: list[str] = []
    records: list[tuple[int, int]] = []
    with (
        writing(folder),
        (folder / "pixels").open("ab") as pixels,
        (folder / "index").open("ab") as index,
        progress("Reading images", count) as advance,
        warnings.catch_warnings(record=True),  # Pillow's do not name the file.
    ):

        def commit() -> None:
            """Pixels reach the disk before the records that vouch for them."""
            pixels.flush()
            os.fsync(pixels.fileno())
            index.write(np.array(records, RECORD).tobytes())
            index.flush()
            records.clear()

        workers = min(os.cpu_count() or 1, 32)
        for decoded in prefetch(
            lambda chunk: [(k, n, decode(x, size)) for k, n, x in chunk], chunks, workers
        ):
            for key, name, (image, problem) in decoded:
                if problem:
                    (unreadable if image is None else odd).append(f"  {name}: {problem}")
                if image is not None:
                    pixels.write(image.data)
                    records.append((key, zlib.crc32(image.data)))
            if len(records) >= 16 * CHUNK:
                commit()
            advance(len(decoded))
        commit()
    _report(unreadable, "left out as unreadable", folder / "unreadable.txt")
    _report(odd, "used despite a fault", folder / "faults.txt")


def _report(lines: list[str], what: str, file: Path) -> None:
    if len(lines) > NAMED:
        file.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="backslashreplace")
    if lines:
        rest = [f"  and {len(lines) - NAMED:,} more, listed in {file}"] if len(lines) > NAMED else []
        warn("\n".join([f"{len(lines):,} file{'s' * (len(lines) > 1)} {what}:", *lines[:NAMED], *rest]))
