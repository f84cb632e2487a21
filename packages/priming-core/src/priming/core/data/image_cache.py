"""Images decoded once, into a file that is mapped into memory.

A cache is two files that only grow: `pixels` holds a uint8 `[size, size, 3]` row for each image, and `index`
a `RECORD` for each row. An image is known by its name, size and times, so a changed file gets a new row, and
an interrupted build goes on from where it was.
"""

import hashlib
import os
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from priming.core.console import progress, warn
from priming.core.data.images import decode
from priming.core.data.prefetch import prefetch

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


def cache_images(root: Path, names: Sequence[str], size: int, cache: Path | None = None) -> CachedImages:
    """The images `root / name` at `size` pixels, decoding only those that are new or changed."""
    digest = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:16]
    folder = (cache or user_cache_path("priming")) / f"images-v{VERSION}" / f"{digest}-{size}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds copies of pictures that may be private.
    keys = np.fromiter((_key(root, name) for name in names), np.uint64, len(names))
    row_bytes = 3 * size * size
    with FileLock(folder / "lock"):
        index = _open(folder, row_bytes, keys)
        missing = np.flatnonzero(_find(index, keys) < 0)
        if len(missing):
            _append(folder, [root / names[i] for i in missing.tolist()], keys[missing], size)
            index = np.fromfile(folder / "index", RECORD)
        rows = _find(index, keys)
        if not len(index):
            return CachedImages(np.empty((0, size, size, 3), np.uint8), rows, np.zeros(len(keys), np.uint32))
        pixels = np.memmap(folder / "pixels", np.uint8, "r", shape=(len(index), size, size, 3))
    return CachedImages(pixels, rows, index["crc"][rows])


def _key(root: Path, name: str) -> int:
    try:
        stat = (root / name).stat()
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


def _append(folder: Path, paths: list[Path], keys: np.ndarray, size: int) -> None:
    chunks = [slice(start, start + CHUNK) for start in range(0, len(paths), CHUNK)]
    unreadable: list[str] = []
    odd: list[str] = []
    with (
        (folder / "pixels").open("ab") as pixels,
        (folder / "index").open("ab") as index,
        progress("Reading images", len(paths)) as advance,
        warnings.catch_warnings(record=True),  # Pillow's do not name the file.
    ):
        results = prefetch(lambda part: [decode(p, size) for p in paths[part]], chunks, os.cpu_count() or 1)
        records: list[tuple[int, int]] = []
        for part, decoded in zip(chunks, results, strict=True):
            for path, key, (image, problem) in zip(paths[part], keys[part], decoded, strict=True):
                if problem:
                    (unreadable if image is None else odd).append(f"  {path}: {problem}")
                if image is not None:
                    pixels.write(image.data)
                    records.append((key, zlib.crc32(image.data)))
            if len(records) >= 16 * CHUNK or part == chunks[-1]:
                # Pixels reach the disk before the records that vouch for them.
                pixels.flush()
                os.fsync(pixels.fileno())
                index.write(np.array(records, RECORD).tobytes())
                index.flush()
                records = []
            advance(len(decoded))
    _report(unreadable, "left out as unreadable", folder / "unreadable.txt")
    _report(odd, "used despite a fault", folder / "faults.txt")


def _report(lines: list[str], what: str, file: Path) -> None:
    if len(lines) > NAMED:
        file.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="backslashreplace")
    if lines:
        rest = [f"  and {len(lines) - NAMED:,} more, listed in {file}"] if len(lines) > NAMED else []
        warn("\n".join([f"{len(lines):,} file{'s' * (len(lines) > 1)} {what}:", *lines[:NAMED], *rest]))
