"""LeRobot's data sets, v2 (files for each episode) and v3 (many episodes in each file)."""

import json
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from priming.core.errors import UserError
from priming.world.episodes.source import (
    Damaged,
    Episode,
    Recording,
    Source,
    decode_images,
    inside,
    pick_camera,
    reading,
    stamp,
)
from priming.world.episodes.video import read_video

INFO = "meta/info.json"


def holds(root: Path) -> bool:
    return (root / INFO).is_file()


def open_source(root: Path, camera: str | None) -> Source:
    info = json.loads((root / INFO).read_bytes())
    features, version = info["features"], str(info["codebase_version"])
    if not version.startswith(("v2", "v3")):
        raise UserError(f"{root} is in LeRobot's format {version}. Versions 2 and 3 can be read.")
    if not (action := next((key for key in ("action", "actions") if key in features), None)):
        raise UserError(f"{root} has no feature called action. It has: {', '.join(features)}.")
    views = [key for key, x in features.items() if x["dtype"] in ("video", "image") and "depth" not in key]
    camera = pick_camera(views, camera, root)
    filmed = features[camera]["dtype"] == "video"
    ranges = {name: range(*map(int, span.split(":"))) for name, span in info.get("splits", {}).items()}
    splits: dict[str, list[Episode]] = {}
    places = (_v2 if version.startswith("v2") else _v3)(root, info, camera if filmed else None)
    for number, data, video, start in sorted(places, key=lambda place: place[0]):
        table = inside(root, info["data_path"].format(**data))
        film = inside(root, info["video_path"].format(video_key=camera, **video)) if filmed else None
        read = partial(_read, table, number, action, film or camera, start)
        split = next((name for name, span in ranges.items() if name != "train" and number in span), "train")
        changes = stamp(table, film or table, extra=start)
        splits.setdefault(split, []).append(Episode(f"episode {number}", changes, read))
    names = features[action].get("names") or []
    names = [name for part in names.values() for name in part] if isinstance(names, dict) else names
    columns = f" ({', '.join(map(str, names))})" if names else ""
    return Source(f"LeRobot's {info.get('robot_type') or 'unnamed robot'}{columns}", splits, camera)


Place = tuple[int, dict[str, int], dict[str, int], int | None]
"""An episode's number, what fills the two templates, and its first frame if its video is shared."""


def _v2(root: Path, info: dict[str, Any], camera: str | None) -> Iterator[Place]:
    for line in filter(bytes.strip, (root / "meta/episodes.jsonl").read_bytes().splitlines()):
        number = json.loads(line)["episode_index"]
        fields = {"episode_index": number, "episode_chunk": number // info["chunks_size"]}
        yield number, fields, fields, None


def _v3(root: Path, info: dict[str, Any], camera: str | None) -> Iterator[Place]:
    for file in sorted(root.glob("meta/episodes/*/[!.]*.parquet")):
        columns = [name for name in pq.read_schema(file).names if not name.startswith("stats/")]
        for row in pq.read_table(file, columns=columns).to_pylist():
            data, video = (
                {key: row[f"{part}/{key}"] for key in ("chunk_index", "file_index")}
                for part in ("data", f"videos/{camera}" if camera else "data")
            )
            start = round(row[f"videos/{camera}/from_timestamp"] * info["fps"]) if camera else 0
            yield row["episode_index"], data, video, start


@lru_cache(maxsize=2)
def _table(file: Path, changes: str, columns: tuple[str, ...]) -> Any:
    return pq.ParquetFile(file).read(columns=["episode_index", "frame_index", *columns])


def _read(file: Path, number: int, action: str, camera: Path | str, start: int | None) -> Recording:
    """`camera` is a video, or the column that holds the images."""
    table = _table(file, stamp(file), (action,) if isinstance(camera, Path) else (action, camera))
    rows = table.filter(pc.field("episode_index") == number).sort_by("frame_index")
    if not np.array_equal(np.ravel(rows["frame_index"].to_pylist()), np.arange(max(len(rows), 1))):
        raise Damaged(f"some of its rows are missing from {file.name}")
    actions = np.array(rows[action].to_pylist())
    if isinstance(camera, Path):
        return Recording(actions, read_video(camera, start or 0, None if start is None else len(rows)))
    return Recording(actions, decode_images(_images(rows[camera])))


def _images(column: Any) -> Iterator[bytes]:
    with reading():
        yield from (image["bytes"].as_py() for image in column)
