"""Random draws that follow from (seed, stage, step, row), and never from the process or the micro-batch."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


def seeds(*key: int | str) -> np.random.SeedSequence:
    """An independent source of randomness for each key."""
    return np.random.SeedSequence([zlib.crc32(k.encode()) if isinstance(k, str) else k for k in key])


@lru_cache(maxsize=8)
def _row_seeds(key: tuple[int | str, ...], count: int) -> np.ndarray:
    """They can only be made from the first on, so sampling in batches would otherwise take quadratic time."""
    return seeds(*key).generate_state(count, np.uint64)


@dataclass(frozen=True)
class Draws:
    """Random tensors for some rows (samples or groups) of a global batch, made on the device.

    A row's values depend on the key, the purpose and the row's number alone.
    """

    key: tuple[int | str, ...]
    rows: range
    device: torch.device

    def __getitem__(self, part: slice) -> "Draws":
        return replace(self, rows=self.rows[part])

    def normal(self, purpose: str, *shape: int) -> Tensor:
        """`[rows, *shape]`, standard normal."""
        return self._fill(purpose, shape, Tensor.normal_)

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        """`[rows, *shape]`, uniform on [0, 1)."""
        return self._fill(purpose, shape, Tensor.uniform_)

    def _fill(self, purpose: str, shape: tuple[int, ...], fill: Callable[..., Tensor]) -> Tensor:
        values = torch.empty((len(self.rows), *shape), device=self.device)
        generator = torch.Generator(self.device if self.device.type == "cuda" else "cpu")
        known = _row_seeds((*self.key, purpose), 2 ** self.rows.stop.bit_length())
        row_seeds = known[self.rows.start : self.rows.stop]
        for row, seed in zip(values, row_seeds.tolist(), strict=True):
            fill(row, generator=generator.manual_seed(seed))
        return values
