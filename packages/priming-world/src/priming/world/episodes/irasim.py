"""IRASim's layout: `annotation/SPLIT/NAME.json` holds the actions, and names the videos."""

import json
from functools import partial
from pathlib import Path

from priming.core.errors import UserError
from priming.world.episodes.source import (
    IRASIM,
    MAX_ACTIONS,
    Damaged,
    Episode,
    Recording,
    Source,
    check_size,
    inside,
    reading,
    size_of,
    stamp,
)
from priming.world.episodes.video import read_video


def holds(root: Path) -> bool:
    return any(root.glob("annotation/*/*.json"))


def open_source(root: Path, camera: str | None) -> Source:
    if not (camera := camera or "0").isdecimal():
        raise UserError(f"The cameras of {root} have numbers, from 0. Set data.camera to one.")
    splits: dict[str, list[Episode]] = {}
    for file in sorted(root.glob("annotation/*/[!.]*.json")):
        try:
            with reading():
                video = _annotation(root, file, int(camera))[1]
        except Damaged:  # Reading it will say why.
            video = file
        name, read = file.relative_to(root).as_posix(), partial(_read, root, file, int(camera))
        splits.setdefault(file.parent.name, []).append(
            Episode(name, stamp(file, video), read, size_of(video))
        )
    return Source(IRASIM, splits, camera)


def _annotation(root: Path, file: Path, camera: int) -> tuple[dict, Path]:
    check_size("its annotation", file.stat().st_size, MAX_ACTIONS)
    annotation = json.loads(file.read_bytes())
    if camera >= len(annotation["videos"]):
        raise Damaged(f"it has no camera {camera}")
    return annotation, inside(root, annotation["videos"][camera]["video_path"])


def _read(root: Path, file: Path, camera: int) -> Recording:
    annotation, video = _annotation(root, file, camera)
    return Recording(annotation["action"], read_video(video))
