"""Small runs, and episodes whose frames and actions say which they are."""

import json
import struct
from io import BytesIO

import av
import numpy as np
from PIL import Image

from priming.core import actions
from priming.core.train import loop
from priming.world.cli import RECIPES
from priming.world.task import WorldTask

SHORT = ("pretrain.steps=2", "posttrain.steps=1")


def make_task(*assignments, data=None, recipe="tiny", init=None, out=None):
    request = actions.Request("train", recipe, data, out, ["device=cpu", *assignments], init)
    return actions.plan_run(WorldTask, RECIPES, request)[0]


def train(out, *assignments, **options):
    loop.train(make_task(*assignments, out=out, **options), out)
    return out


def numbered(length, episode=0):
    """Frame t is a grey of `8 t`, and action t is `(t, episode)`."""
    frames = np.broadcast_to(
        (8 * np.arange(length) % 256).astype(np.uint8)[:, None, None, None], (length, 16, 24, 3)
    )
    return frames, np.stack([np.arange(length), np.full(length, episode)], 1).astype(np.float32)


def write_video(path, frames, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        height, width = frames.shape[1:3]
        stream = container.add_stream("libx264", 5, {"crf": "10"}, width=width, height=height)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode())


def write_pairs(folder, lengths, first=0):
    for episode, length in enumerate(lengths, first):
        frames, moves = numbered(length, episode)
        write_video(folder / f"{episode:03d}.mp4", frames)
        np.savez(folder / f"{episode:03d}.npz", moves)
    return folder


def png(frame):
    Image.fromarray(np.ascontiguousarray(frame)).save(buffer := BytesIO(), "PNG")
    return buffer.getvalue()


def write_rlds(folder, shards, name="fractal20220817_data"):
    """Each episode of each shard is a dict of features under `steps/`: lists of bytes, or arrays."""
    folder.mkdir(parents=True)
    steps = {}
    for key, value in shards[0][0].items():
        *parents, leaf = key.split("/")
        level = steps
        for parent in parents:
            level = level.setdefault(parent, {"featuresDict": {"features": {}}})["featuresDict"]["features"]
        level[leaf] = {"image" if isinstance(value, list) else "tensor": {}}
    sequence = {"sequence": {"feature": {"featuresDict": {"features": steps}}}}
    (folder / "features.json").write_text(json.dumps({"featuresDict": {"features": {"steps": sequence}}}))
    splits = [{"name": "train", "shardLengths": [str(len(shard)) for shard in shards]}]
    (folder / "dataset_info.json").write_text(json.dumps({"name": name, "splits": splits}))
    for index, shard in enumerate(shards):
        file = folder / f"{name}-train.tfrecord-{index:05d}-of-{len(shards):05d}"
        file.write_bytes(b"".join(map(_record, shard)))
    return folder


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _feature(value):
    if isinstance(value, list):
        return _field(1, b"".join(_field(1, item) for item in value))
    if value.dtype.kind == "f":
        return _field(2, _field(1, value.astype("<f4").tobytes()))
    return _field(3, _field(1, b"".join(_varint(int(x) % 2**64) for x in value.ravel())))


def _crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _record(episode):
    entries = (_field(1, f"steps/{key}".encode()) + _field(2, _feature(x)) for key, x in episode.items())
    payload = _field(1, b"".join(_field(1, entry) for entry in entries))
    length = struct.pack("<Q", len(payload))
    return length + _crc(length) + payload + _crc(payload)
