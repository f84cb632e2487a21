"""Recognising a folder of episodes, and setting some of them aside."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from priming.core.console import warn
from priming.core.errors import UserError
from priming.world.episodes import irasim, lerobot, pairs, rlds
from priming.world.episodes.source import RT1_FIELDS, VALIDATION, Damaged, Episode, Source, reading

READERS: tuple[Any, ...] = (lerobot, rlds, irasim, pairs)
LAYOUTS = (
    "NAME.mp4 beside NAME.npz, there or in train/ and val/; RLDS, with dataset_info.json; "
    "LeRobot, with meta/info.json; or IRASim, with annotation/"
)
SPLIT_SEED = 314
"""With this, 2.5% of RT-1's episodes are the paper's validation set."""


class Split(NamedTuple):
    """`carved`: the data has no validation episodes of its own, so these were taken from its only split."""

    train: list[Episode]
    held_out: list[Episode]
    carved: bool


def open_folder(path: Path, camera: str | None) -> tuple[Path, Source]:
    """The one data set at `path` or up to two folders below it, and where it is."""
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. --data takes one of episodes: {LAYOUTS}.")
    found = list(_find(path, 2))
    if len(found) != 1:
        listed = ", ".join(str(root) for root, _ in found[:5])
        raise UserError(
            f"{path} holds several data sets. Give one of them: {listed}."
            if found
            else f"There are no episodes in {path}. These layouts can be read: {LAYOUTS}."
        )
    root, open_source = found[0]
    try:
        with reading():
            source = open_source(root, camera)
    except Damaged as error:
        raise UserError(f"The description of the episodes in {root} cannot be read: {error}.") from None
    if camera is not None and source.camera is None:
        raise UserError(f"The episodes in {root} have one camera, so data.camera cannot be set.")
    return root, source


def split(source: Source, share: float) -> Split:
    train = [e for name, episodes in source.splits.items() if name not in VALIDATION for e in episodes]
    if "train" in source.splits:
        train = source.splits["train"]
    for name in VALIDATION:
        if held_out := _without_copies(source.splits.get(name, []), train, name):
            return Split(train, held_out, carved=False)
    taken = carve(len(train), share) if source.origin == RT1_FIELDS else _by_name(train, share)
    chosen = set(taken.tolist())
    sides = [[e for index, e in enumerate(train) if (index in chosen) == side] for side in (False, True)]
    return Split(sides[0], sides[1], carved=True)


def carve(count: int, share: float) -> np.ndarray:
    """Which of `count` episodes are held out: at least one, and never all."""
    taken = min(max(round(share * count), 1), max(count - 1, 0))
    return np.random.default_rng(SPLIT_SEED).permutation(count)[:taken]


def _by_name(episodes: list[Episode], share: float) -> np.ndarray:
    """Like `carve`, but adding episodes never moves one that has trained to the held-out side."""
    lots = np.array([int.from_bytes(hashlib.sha256(ascii(e.name).encode()).digest()[:4]) for e in episodes])
    taken = min(max(int((lots < share * 2**32).sum()), 1), max(len(episodes) - 1, 0))
    return lots.argsort(kind="stable")[:taken]


def _find(folder: Path, depth: int) -> Iterator[tuple[Path, Callable[[Path, str | None], Source]]]:
    if reader := next((reader for reader in READERS if reader.holds(folder)), None):
        yield folder, reader.open_source
    elif depth:
        for inner in sorted(folder.glob("[!.]*/")):
            with suppress(PermissionError):
                yield from _find(inner, depth - 1)


def _without_copies(held_out: list[Episode], train: list[Episode], name: str) -> list[Episode]:
    by_size = defaultdict(list)
    for episode in train:
        if episode.size:
            by_size[episode.size].append(episode)
    kept = [e for e in held_out if not any(_same_actions(e, other) for other in by_size[e.size or 0])]
    if copies := len(held_out) - len(kept):
        warn(f"{copies:,} of {len(held_out):,} episodes in {name} are left out, as copies of training ones.")
    return kept


def _same_actions(first: Episode, second: Episode) -> bool:
    try:
        return np.array_equal(first.open().actions, second.open().actions)
    except Damaged:
        return False
