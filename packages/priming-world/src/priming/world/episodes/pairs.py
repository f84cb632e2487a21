"""DriftWorld's layout: `NAME.mp4` beside `NAME.npz`, in a folder for each split or in one for all."""

from functools import partial
from pathlib import Path

import numpy as np

from priming.world.episodes.source import NPZ, VALIDATION, Damaged, Episode, Recording, Source, size_of, stamp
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
    with np.load(array) as file:
        keys = [key for key in KEYS if key in file] or file.files
        if not keys or (len(keys) > 1 and keys[0] not in KEYS):
            raise Damaged(f"{array.name} has no array called {' or '.join(KEYS)}")
        return Recording(file[keys[0]], read_video(video))
