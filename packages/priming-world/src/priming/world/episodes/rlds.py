"""RLDS as TensorFlow Datasets stores it: one record for each episode."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from priming.core.errors import UserError
from priming.world.episodes import tfrecord
from priming.world.episodes.source import (
    JOINED,
    RT1_FIELDS,
    Damaged,
    Episode,
    Recording,
    Source,
    decode_images,
    inside,
    pick_camera,
    stamp,
)

INFO = "dataset_info.json"
RT1 = [
    f"steps/action/{name}"
    for name in (
        "world_vector",
        "rotation_delta",
        "gripper_closedness_action",
        "base_displacement_vector",
        "base_displacement_vertical_rotation",
    )
]


def holds(root: Path) -> bool:
    return (root / INFO).is_file() and (root / "features.json").is_file()


def open_source(root: Path, camera: str | None) -> Source:
    info = json.loads((root / INFO).read_bytes())
    features = dict(_leaves(json.loads((root / "features.json").read_bytes())))
    views = [k for k, x in features.items() if k.startswith("steps/") and "image" in x and "depth" not in k]
    camera = pick_camera(views, camera, root)
    fields = sorted(k for k in features if f"{k}/".startswith("steps/action/") and "terminate" not in k)
    if not fields:
        raise UserError(f"{root} has no feature called steps/action.")
    origin = f"RLDS {info['name']}"
    if set(RT1) <= set(fields):
        fields, origin = RT1, RT1_FIELDS
    elif len(fields) > 1:
        origin += f"{JOINED}{', '.join(field.removeprefix('steps/action/') for field in fields)}"
    splits: dict[str, list[Episode]] = {}
    for split in info["splits"]:
        lengths, episodes = split["shardLengths"], splits.setdefault(split["name"], [])
        for shard, length in enumerate(lengths):
            file = inside(root, f"{info['name']}-{split['name']}.tfrecord-{shard:05d}-of-{len(lengths):05d}")
            places, changes = dict(enumerate(tfrecord.records(file) if file.is_file() else ())), stamp(file)
            # A lost record keeps its number, so that the split of the others stays the same.
            for number in range(int(length)):
                place = places.get(number)
                read = partial(_read, file, place, fields, camera)
                episodes.append(Episode(f"{file.name}, record {number}", changes, read, place and place[1]))
    return Source(origin, splits, camera)


def _leaves(feature: dict[str, Any], path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    if "featuresDict" in feature:
        for name, inner in feature["featuresDict"]["features"].items():
            yield from _leaves(inner, f"{path}/{name}")
    elif "sequence" in feature:
        yield from _leaves(feature["sequence"]["feature"], path)
    else:
        yield path[1:], feature


def _read(file: Path, place: tuple[int, int] | None, fields: list[str], camera: str) -> Recording:
    if place is None:
        raise Damaged("its shard is missing, or is cut off or damaged before it")
    example = tfrecord.read_example(file, *place)
    if not (images := tfrecord.values(example[camera])):
        raise Damaged("it has no frames")
    columns = [tfrecord.values(example[field]) for field in fields]
    if not all(isinstance(column, np.ndarray) for column in columns):
        raise Damaged("its actions are not stored as numbers")
    return Recording(np.hstack([x.reshape(len(images), -1) for x in columns]), decode_images(images))
