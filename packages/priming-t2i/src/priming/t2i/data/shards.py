"""WebDataset shards, read in place through an index of where each pair lies.

A sample is then a seek away, so any process can read any part of a batch: shards may be few or uneven, and
resuming needs no position in a stream.
"""

import io
import os
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock

from priming.core.console import progress, warn
from priming.core.data.folders import BANNERS, choose_shards, entries, has_images
from priming.core.data.image_cache import file_key
from priming.core.data.images import MAX_BYTES, SUFFIXES, decode
from priming.core.errors import UserError
from priming.core.storage import atomic
from priming.t2i.data.pairs import LAYOUTS, Pairs, caption_key, digest
from priming.t2i.tables import MAX_CAPTION, MAX_CAPTION_BYTES, as_text

SPAN = [("offset", "<u8"), ("size", "<u4")]
RECORD = np.dtype([("image", SPAN), ("text", SPAN), ("key", "<u8"), ("crc", "<u4")])
"""`crc` is of the image's last bytes, which stand for its content without all of it being read."""
DEPTH = 2
MAX_HEADER = 2**20
NAMED = 20


class Shards(Pairs):
    def __init__(self, name: str, files: list[Path], held_out: bool, size: int, cache: Path) -> None:
        self.name, self.files, self.held_out, self.size = name, files, held_out, size
        folder = cache / "shards-v1"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        stems = [digest(os.fsencode(f.resolve()), str(file_key(f.parent, f.name)).encode()) for f in files]
        joined = folder / f"{digest(*(stem.encode() for stem in stems))}.index"
        counts, problems, parts = [], [], []
        with FileLock(f"{joined}.lock"):
            with progress("Indexing shards", len(files)) as advance:
                for file, stem in zip(files, stems, strict=True):
                    records, problem = _index(file, folder / f"{stem}.npz")
                    counts.append(len(records))
                    problems += [f"  {file}: {problem}"] * bool(problem)
                    parts.append(digest(records["key"], records["crc"], records["image"]["size"]).encode())
                    advance()
            if not joined.exists():
                with atomic(joined) as temporary, temporary.open("wb") as out:
                    out.writelines(
                        _index(f, folder / f"{s}.npz")[0].tobytes() for f, s in zip(files, stems, strict=True)
                    )
        if problems:
            warn("\n".join([f"{len(problems):,} of {len(files):,} shards have faults:", *problems[:NAMED]]))
        if not sum(counts):
            raise UserError(f"The shards in {name} hold no image with a caption. {LAYOUTS}")
        self.records, self.ends = np.memmap(joined, RECORD, "r"), np.cumsum(counts)
        self.keys, self.fingerprint = self.records["key"], digest(*parts)
        self.unreadable: set[int] = set()

    def caption(self, index: int) -> str:
        return as_text(self._read(index, "text"), self._file(index)).strip()

    def image(self, index: int) -> np.ndarray | None:
        pixels, problem = decode(self._read(index, "image"), self.size)
        if pixels is None and index not in self.unreadable:
            self.unreadable.add(index)
            if (count := len(self.unreadable)) <= NAMED or count.bit_count() == 1:
                where = f"{self.caption(index)[:40]!r} in {self._file(index)}"
                warn(f"The image of {where} is skipped ({count:,} so far): {problem}")
        return pixels

    def _file(self, index: int) -> Path:
        return self.files[self.ends.searchsorted(index, "right")]

    def _read(self, index: int, part: str) -> bytes:
        offset, size = self.records[index][part].item()
        with self._file(index).open("rb", buffering=0) as file:
            file.seek(offset)
            return file.read(size)


def open_shards(path: Path, held_out: bool, size: int, cache: Path) -> Shards | None:
    """`None` unless the path is a shard, or a folder of them."""
    name, files, held_out = choose_shards(path, _find(path, DEPTH), held_out)
    if not files:
        return None
    if has_images(path, more_than=BANNERS):
        warn(f"{path} is read as a folder of images, so the .tar files in it are left out.")
        return None
    return Shards(name, files, held_out, size, cache)


def _find(path: Path, depth: int) -> Iterator[Path]:
    if path.is_file():
        yield from [path] * (path.suffix.lower() == ".tar")
    elif path.is_dir() and depth >= 0:
        for entry in entries(path):
            if entry.is_dir() or entry.name.lower().endswith(".tar"):
                yield from _find(Path(entry.path), depth - 1)


def _index(shard: Path, stored: Path) -> tuple[np.ndarray, str]:
    """A shard's records, and what is wrong with it. Each shard is read once."""
    with FileLock(f"{stored}.lock"):
        if not stored.exists():
            records, problem = _scan(shard)
            with atomic(stored) as temporary, temporary.open("wb") as file:
                np.savez(file, records=records, problem=problem)
    with np.load(stored) as arrays:
        return arrays["records"], str(arrays["problem"])


class _Bounded(io.BufferedReader):
    """tarfile reads a long name or an extended header whole, whatever size the archive claims for it."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= MAX_HEADER:
            raise tarfile.ReadError(f"a header is over the limit of {MAX_HEADER:,} bytes")
        return super().read(size)


def _scan(shard: Path) -> tuple[np.ndarray, str]:
    images: dict[str, tuple[tuple[int, int], int]] = {}
    texts: dict[str, tuple[tuple[int, int], int]] = {}
    end, problems, stems = shard.stat().st_size, [], set()
    large: dict[str, str] = {}
    with _Bounded(io.FileIO(shard)) as file:
        try:
            with tarfile.open(fileobj=file, mode="r:") as tar:
                for member in tar:
                    stem, suffix = os.path.splitext(member.name)  # noqa: PTH122 (a Path costs more)
                    span, suffix = (member.offset_data, member.size), suffix.lower()
                    hidden = stem.rpartition("/")[2].startswith(".")
                    if not member.isreg() or hidden or sum(span) > end or suffix not in (".txt", *SUFFIXES):
                        continue
                    stems.add(stem)
                    if member.size > (MAX_CAPTION_BYTES if suffix == ".txt" else MAX_BYTES):
                        large[stem] = member.name
                    elif suffix != ".txt":
                        file.seek(max(span[0], sum(span) - 256))
                        images.setdefault(stem, (span, zlib.crc32(file.read(min(member.size, 256)))))
                    else:
                        file.seek(span[0])
                        if len(caption := _caption(file.read(member.size))) > MAX_CAPTION:
                            large[stem] = member.name
                        elif caption:
                            texts[stem] = (span, caption_key(caption))
                file.seek(tar.offset)
                if file.read(512) != bytes(512):  # tarfile takes a broken header for the end.
                    raise tarfile.ReadError("it does not end as a tar file does")
        except tarfile.TarError as error:
            problems.append(f"it is cut off, damaged or compressed ({error}); only whole pairs are used")
    records = [(span, *texts[stem], crc) for stem, (span, crc) in images.items() if stem in texts]
    if large:
        problems.append(
            f"{len(large):,} samples are over the limit of {MAX_BYTES:,} bytes for an image or "
            f"{MAX_CAPTION:,} characters for a caption, and are left out, such as {min(large.values())!r}"
        )
    if lone := len(stems - (images.keys() & texts.keys()) - large.keys()):
        problems.append(f"{lone:,} samples lack an image or a UTF-8 .txt caption, and are left out")
    return np.array(records, RECORD), "; ".join(problems)


def _caption(content: bytes) -> str:
    try:
        return as_text(content, "").strip()
    except UserError:
        return ""
