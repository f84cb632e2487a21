"""What a reader gives: episodes that are listed quickly and read on demand."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from priming.core.data.images import open_image
from priming.core.errors import UserError

NPZ, IRASIM, RT1_FIELDS = "npz files", "IRASim annotations", "RT-1's RLDS fields"
JOINED = ", joined from "
"""In the origin of actions that are several fields, in the order of their names."""
VALIDATION = ("val", "validation", "valid", "eval", "test")
"""The first of these splits that the data has is held out. None of them ever trains."""
NPY_LOCK = threading.Lock()
"""Held to read an array. NumPy parses its header with `ast`, which Python 3.11 does not make thread-safe."""
MAX_FRAME = 8192 * 8192
"""Pixels in one frame."""
MAX_ACTIONS = 2**28
"""Bytes of an episode's array of actions, or of the annotation that holds them."""


class Damaged(Exception):
    """An episode that cannot be used. It is named and left out."""


class Recording(NamedTuple):
    """Action t of `actions [time, columns]` takes frame t to frame t + 1. The last may be missing.

    `frames` are uint8 `[height, width, 3]`, and are decoded as they are asked for.
    """

    actions: np.ndarray
    frames: Iterable[np.ndarray]


class Episode(NamedTuple):
    """`name` is unique in its source, and `stamp` changes when its files do.

    Episodes with the same `size` in bytes and the same actions are taken for copies.
    """

    name: str
    stamp: str
    read: Callable[[], Recording]
    size: int | None = None

    def open(self) -> Recording:
        with reading():
            actions, frames = self.read()
            actions = np.asarray(actions, np.float32)
        actions = actions[:, None] if actions.ndim == 1 else actions
        if actions.ndim != 2 or not actions.shape[1]:
            raise Damaged(f"its actions have the shape {list(actions.shape)}, and not [time, columns]")
        if not np.isfinite(actions).all():
            raise Damaged("some of its actions are not finite")
        return Recording(actions, frames)


class Source(NamedTuple):
    """Episodes by split. `origin` says whose actions they are, and `camera` which view is read."""

    origin: str
    splits: dict[str, list[Episode]]
    camera: str | None = None


@contextmanager
def reading() -> Iterator[None]:
    """Around the parsing of an episode's files."""
    try:
        yield
    except (Damaged, UserError, MemoryError):
        raise
    except KeyError as error:
        raise Damaged(f"it lacks {error}") from error
    except Exception as error:  # Each format's parser has errors of its own.
        raise Damaged(" ".join(str(error).split())[:200] or type(error).__name__) from error


def stamp(*files: Path, extra: Any = None) -> str:
    """The change time also catches an edit that puts the size and the modification time back."""
    found = [file.stat() if file.is_file() else None for file in files]
    return repr([extra, *(s and (s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in found)])


def check_size(what: str, size: int, limit: int, unit: str = "bytes") -> None:
    if size > limit:
        raise Damaged(f"{what} has {size:,} {unit}, over the limit of {limit:,}")


def size_of(file: Path) -> int | None:
    return file.stat().st_size if file.is_file() else None


def inside(root: Path, name: str) -> Path:
    """A file that the data's own description names. It may not point elsewhere."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"it names {name}, which is outside {root}")
    return root / path


def pick_camera(cameras: Sequence[str], wanted: str | None, where: Path) -> str:
    """By its whole name or that name's end. By default the first, with wrist cameras last."""
    matches = [c for c in cameras if wanted is None or c.endswith((f".{wanted}", f"/{wanted}"))]
    if wanted in cameras:
        return str(wanted)
    if not matches or (wanted and len(matches) > 1):
        listed = f"Set data.camera to one of: {', '.join(cameras)}." if cameras else "It has no RGB camera."
        raise UserError(f"There is no single camera{f' {wanted!r}' if wanted else ''} in {where}. {listed}")
    return min(matches, key=lambda name: ("wrist" in name or "hand" in name, name))


def decode_images(images: Iterable[bytes | memoryview]) -> Iterator[np.ndarray]:
    for image in images:
        with reading(), open_image(bytes(image), MAX_FRAME) as opened:
            frame = np.asarray(opened.convert("RGB"))
        yield frame
