"""Episodes decoded and encoded once.

Each has two files: `.frames` holds a row for each frame as the codec stores it, and `.npz`, written last, its
actions and a description. So a build can be interrupted, and several processes can share one.
"""

import errno
import hashlib
import json
import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from priming.core.console import progress
from priming.core.data.prefetch import prefetch
from priming.core.errors import UserError
from priming.core.storage import atomic
from priming.world.codec import FrameCodec
from priming.world.episodes.source import NPY_LOCK, Damaged, Episode

VERSION = 1
BATCH = 16


class Clip(NamedTuple):
    """A cached episode of `len(actions) + 1` frames. `fault` says why it was cut short, if it was."""

    name: str
    file: Path
    actions: np.ndarray
    checksum: int
    fault: str = ""

    @property
    def length(self) -> int:
        return len(self.actions) + 1


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


class FrameCache:
    """`source` says whose episodes these are: a folder and a camera."""

    def __init__(self, parent: Path | None, source: object, codec: FrameCodec, device: torch.device) -> None:
        self.codec, self.device, self.shape = codec, device, codec.stored_shape()
        self.row_bytes = math.prod(self.shape) * np.dtype(codec.dtype).itemsize
        parent = parent or user_cache_path("priming")
        self.folder = parent / f"episodes-v{VERSION}" / digest(source, codec.identity())
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # The recordings may be private.

    def clips(self, episodes: Sequence[Episode], workers: int) -> list[Clip | Damaged]:
        """Each episode, or what is wrong with it. Those that another process is at are come back to."""
        found: list[Clip | Damaged | None] = [self._cached(episode) for episode in episodes]
        with progress("Encoding episodes", sum(each is None for each in found)) as advance:
            for timeout in (0, -1):
                missing = [(index, timeout) for index, each in enumerate(found) if each is None]
                results = prefetch(lambda job: self._get(episodes[job[0]], job[1]), missing, workers)
                for (index, _), result in zip(missing, results, strict=True):
                    found[index] = result
                    advance(result is not None)
        return [each for each in found if each is not None]

    def read(self, clip: Clip, start: int, count: int) -> np.ndarray:
        size = count * math.prod(self.shape)
        rows = np.fromfile(clip.file, self.codec.dtype, size, offset=start * self.row_bytes)
        if len(rows) != size:
            raise UserError(f"The cache of {clip.name} changed while it was in use. Run the command again.")
        return rows.reshape(count, *self.shape)

    def _file(self, episode: Episode) -> Path:
        name = digest(episode.name)
        return self.folder / name[:2] / f"{name[2:]}.frames"

    def _cached(self, episode: Episode) -> Clip | None:
        file = self._file(episode)
        try:
            with NPY_LOCK, np.load(file.with_suffix(".npz")) as stored:
                (stamp, checksum, fault), actions = json.loads(str(stored["about"])), stored["actions"]
            whole = stamp == episode.stamp and file.stat().st_size == (len(actions) + 1) * self.row_bytes
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None
        return Clip(episode.name, file, actions, checksum, fault) if whole else None

    def _get(self, episode: Episode, timeout: float) -> Clip | Damaged | None:
        try:
            with FileLock(self._file(episode).parent / "lock", timeout):
                return self._cached(episode) or self._build(episode)
        except Timeout:
            return None
        except Damaged as error:
            return Damaged(str(error))  # Without the frames that its traceback holds on to.
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise UserError(
                f"{self.folder} is full, and each frame takes {self.row_bytes:,} bytes. Free some space and "
                "run the command again, or put the cache elsewhere with --set data.cache=FOLDER."
            ) from None

    def _build(self, episode: Episode) -> Clip:
        (actions, frames), file = episode.open(), self._file(episode)
        remaining, length, checksum = iter(frames), 0, 0
        file.with_suffix(".npz").unlink(missing_ok=True)
        with atomic(file) as temporary, temporary.open("wb") as stream:
            for images in _batches(islice(remaining, len(actions) + 1)):
                stored = self.codec.store(torch.from_numpy(images).to(self.device).permute(0, 3, 1, 2))
                if not stored.isfinite().all():
                    raise UserError(f"The VAE's latents of {episode.name} are not finite in 16 bits.")
                stream.write(stored.cpu().contiguous().numpy().data)
                length, checksum = length + len(images), zlib.crc32(images.data, checksum)
            if not length:
                raise Damaged("it has no frames")
        more = next(remaining, None) is not None
        mismatch = more or length < len(actions)
        fault = f"it has {len(actions):,} actions and {'over ' * more}{length:,} frames" if mismatch else ""
        actions = actions[: length - 1]
        checksum = zlib.crc32(actions.tobytes(), checksum)
        with atomic(file.with_suffix(".npz")) as temporary, temporary.open("wb") as stream:
            np.savez(stream, actions=actions, about=json.dumps([episode.stamp, checksum, fault]))
        return Clip(episode.name, file, actions, checksum, fault)


def _batches(frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    for _, alike in groupby(frames, np.shape):
        while batch := list(islice(alike, BATCH)):
            yield np.stack(batch)
