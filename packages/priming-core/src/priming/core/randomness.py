"""Random draws that follow from (seed, stage, step, row), and never from the process or the micro-batch."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor


def seeds(*key: int | str) -> np.random.SeedSequence:
    """An independent source of randomness for each key."""
    return np.random.SeedSequence([zlib.crc32(k.encode()) if isinstance(k, str) else k for k in key])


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
        row_seeds = seeds(*self.key, purpose).generate_state(self.rows.stop, np.uint64)[self.rows.start :]
        for row, seed in zip(values, row_seeds.tolist(), strict=True):
            fill(row, generator=generator.manual_seed(seed))
        return values
