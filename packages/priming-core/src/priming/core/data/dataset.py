"""Data sets, and the order in which training reads them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from priming.core.randomness import seeds

Condition = Tensor | tuple[Tensor, ...]
"""What a sample is generated for. Each tensor has one row a sample."""


def map_condition(function: Callable[[Tensor], Tensor], condition: Condition) -> Condition:
    return function(condition) if isinstance(condition, Tensor) else tuple(map(function, condition))


def take(condition: Condition, rows: Any) -> Condition:
    return map_condition(lambda x: x[rows], condition)


class Batch(NamedTuple):
    """Samples as they are stored, and their conditions."""

    data: Tensor
    condition: Condition


class Dataset(ABC):
    """Samples by number. What an update reads follows from the seed and the step alone.

    Attributes:
        name: says what this is, in messages and results.
        groups: `[samples]`; samples with the same number share a condition.
        fingerprint: changes when the content does, and not when it only moves.
        held_out: whether this is a split that training never reads.
    """

    name: str
    groups: np.ndarray
    fingerprint: str
    held_out: bool = False

    @abstractmethod
    def load(self, indices: np.ndarray) -> Batch:
        """Read samples. Several threads may call this at once."""

    def conditions(self, indices: np.ndarray) -> Condition:
        """Override this if they can be had without reading the samples."""
        return self.load(indices).condition

    def __len__(self) -> int:
        return len(self.groups)

    @cached_property
    def members(self) -> list[np.ndarray]:
        """The samples of each group that has any."""
        order = np.argsort(self.groups, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.groups[order])) + 1)

    def draw_samples(self, seed: int, step: int, count: int) -> np.ndarray:
        """A stage 1 batch: the next `count` samples of an endless run of shuffled epochs."""
        epochs, places = np.divmod(np.arange(step * count, (step + 1) * count), len(self))
        parts = [_epoch(seed, int(e), len(self))[places[epochs == e]] for e in np.unique(epochs)]
        return np.concatenate(parts)

    def draw_groups(self, key: tuple[int | str, ...], count: int, size: int) -> np.ndarray:
        """A stage 2 batch `[count, size]`: groups chosen uniformly, and samples of each."""
        rng = np.random.default_rng(seeds(*key, "groups"))
        chosen = [self.members[group] for group in _spread(rng, len(self.members), count)]
        return np.stack([members[_spread(rng, len(members), size)] for members in chosen])

    def subset(self, seed: int, count: int) -> np.ndarray:
        """Up to `count` distinct samples, in random order."""
        return np.random.default_rng(seeds(seed, "subset")).permutation(len(self))[:count]


@lru_cache(maxsize=4)
def _epoch(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng(seeds(seed, "epoch", epoch)).permutation(size)


def _spread(rng: np.random.Generator, size: int, count: int) -> np.ndarray:
    """`count` of `range(size)`, repeating none until all have been taken."""
    return np.resize(rng.choice(size, min(size, count), replace=False), count)
