"""The packaged scene: a round pusher and two blocks on a table, seen from above.

An action is the pusher's move, in table widths. A block that is struck slides away and, by chance, to the
left or to the right.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from priming.core.randomness import seeds
from priming.world.episodes.source import Episode, Recording, Source

VERSION = 1
"""Of the scene. Raise it with any change to what is drawn, as caches and models know the scene by it."""
RADIUS, HALF_SIDE = 0.12, 0.09
SPEED, SLIP = 0.09, 0.05
TABLE, PUSHER = (36, 42, 54), (245, 240, 225)
BLOCKS = ((235, 90, 70), (70, 160, 240))


def open_source(count: int, length: int, size: int) -> Source:
    """`count` episodes that train and a tenth as many more, of `length` frames at `size` pixels."""

    def episodes(split: str, number: int) -> list[Episode]:
        read, stamp = partial(_read, split, length, size), f"{VERSION}, {length}"
        return [Episode(f"{split} {index}", stamp, partial(read, index)) for index in range(number)]

    splits = {"train": episodes("train", count), "val": episodes("val", max(count // 10, 2))}
    return Source(f"the pusher scene, version {VERSION}", splits)


def simulate(rng: np.random.Generator, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The places `[length, 3, 2]` of the pusher and the blocks, and the actions `[length - 1, 2]`."""
    angles = rng.uniform(0, 2 * np.pi) + np.arange(3) * 2 * np.pi / 3 + rng.uniform(-0.3, 0.3, 3)
    places = 0.5 + rng.uniform(0.2, 0.35, (3, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)
    path, actions, goal = [places], [], places[1]
    for _ in range(length - 1):
        places = places.copy()
        if rng.random() < 0.25 or np.linalg.norm(goal - places[0]) < SPEED:
            goal = places[rng.integers(1, 3)].copy() if rng.random() < 0.4 else rng.uniform(0.15, 0.85, 2)
        move = SPEED * rng.uniform(0.6, 1) * _unit(_unit(goal - places[0]) + rng.normal(0, 0.35, 2))
        actions.append((places[0] + move).clip(RADIUS, 1 - RADIUS) - places[0])
        places[0] += actions[-1]
        for block in places[1:]:
            if (depth := RADIUS + HALF_SIDE - np.linalg.norm(block - places[0])) > 0:
                away = _unit(block - places[0])
                block += depth * away + rng.choice([-SLIP, SLIP]) * np.array([-away[1], away[0]])
                block[:] = block.clip(HALF_SIDE, 1 - HALF_SIDE)
        path.append(places)
    return np.array(path), np.reshape(actions, (-1, 2))


def draw(path: np.ndarray, size: int) -> np.ndarray:
    """uint8 `[length, size, size, 3]`. Edges are shaded by how much of a pixel they cover."""
    centres = (np.arange(size, dtype=np.float32) + 0.5) / size
    offsets = np.abs(centres - path[..., None].astype(np.float32))
    x, y = offsets[:, :, 0, None, :], offsets[:, :, 1, :, None]
    depths = [
        *(HALF_SIDE - np.maximum(x[:, i], y[:, i]) for i in (1, 2)),
        RADIUS - np.hypot(x[:, 0], y[:, 0]),
    ]
    frames = np.array(TABLE, np.float32)
    for depth, colour in zip(depths, (*BLOCKS, PUSHER), strict=True):
        frames = frames + (depth * size + 0.5).clip(0, 1)[..., None] * (np.array(colour, np.float32) - frames)
    return frames.round().astype(np.uint8)


def _read(split: str, length: int, size: int, index: int) -> Recording:
    path, actions = simulate(np.random.default_rng(seeds("pusher", split, index)), length)

    def frames() -> Iterator[np.ndarray]:
        for start in range(0, length, 32):
            yield from draw(path[start : start + 32], size)

    return Recording(actions, frames())


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.linalg.norm(vector)), 1e-9)
