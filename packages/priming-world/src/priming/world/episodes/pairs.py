"""DriftWorld's layout: `NAME.mp4` beside `NAME.npz`, in a folder for each split or in one for all."""

import math
from functools import partial
from pathlib import Path
from zipfile import ZipFile

from numpy.lib import format as npy

from priming.world.episodes.source import (
    MAX_ACTIONS,
    NPY_LOCK,
    NPZ,
    VALIDATION,
    Damaged,
    Episode,
    Recording,
    Source,
    check_size,
    size_of,
    stamp,
)
from priming.world.episodes.video import read_video

KEYS = ("arr_0", "actions", "action")


def holds(root: Path) -> bool:
    return any(_files(folder, ".mp4") for folder in _folders(root).values())


def open_source(root: Path, camera: str | None) -> Source:
    splits: dict[str, list[Episode]] = {}
    for split, folder in _folders(root).items():
        videos, arrays = _files(folder, ".mp4"), _files(folder, ".npz")
        for stem in sorted(videos.keys() | arrays.keys()):
            video, array = videos.get(stem, folder / f"{stem}.mp4"), arrays.get(stem, folder / f"{stem}.npz")
            name, read = video.relative_to(root).as_posix(), partial(_read, video, array)
            splits.setdefault(split, []).append(Episode(name, stamp(video, array), read, size_of(video)))
    return Source(NPZ, splits)


def _folders(root: Path) -> dict[str, Path]:
    """With no `train` folder, the root's own episodes train, unless it is called `val`."""
    named = {f.name.lower(): f for f in root.iterdir() if f.name.lower() in ("train", *VALIDATION)}
    own = root.resolve().name.lower()
    return {own if own in VALIDATION else "train": root} | {
        split: folder for split, folder in named.items() if folder.is_dir()
    }


def _files(folder: Path, suffix: str) -> dict[str, Path]:
    return {f.stem: f for f in folder.iterdir() if f.suffix.lower() == suffix and not f.name.startswith(".")}


def _read(video: Path, array: Path) -> Recording:
    if not array.is_file():
        raise Damaged(f"its actions, {array.name}, are missing")
    with ZipFile(array) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        keys = [key for key in KEYS if key in members] or list(members)
        if not keys or (len(keys) > 1 and keys[0] not in KEYS):
            raise Damaged(f"{array.name} has no array called {' or '.join(KEYS)}")
        what = f"the array in {array.name}"
        check_size(what, members[keys[0]].file_size, MAX_ACTIONS)
        with NPY_LOCK, archive.open(members[keys[0]]) as file:
            # NumPy allocates what the header claims, before it reads any of it.
            header = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
            shape, _, dtype = header(file)
            check_size(what, math.prod(shape) * max(dtype.itemsize, 1), MAX_ACTIONS)
            file.seek(0)
            return Recording(npy.read_array(file), read_video(video))
