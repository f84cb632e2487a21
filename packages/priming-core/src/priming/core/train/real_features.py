"""The features of real samples: computed when needed, held for a few updates, or cached for the whole run."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from priming.core.console import progress
from priming.core.data.dataset import Dataset
from priming.core.features.encoders import Features
from priming.core.train.memory import even_parts

CHUNK = 125


class RealFeatures:
    """`encode` maps samples, as the data set stores them, to features on the device."""

    def __init__(self, dataset: Dataset, encode: Callable[[Tensor], Features]) -> None:
        self.dataset, self.encode = dataset, encode
        self.cache: Features | None = None
        self.turn = -1
        self.kept: dict[range, Features] = {}
        # Encoding a sample now also shows up a faulty encoder before stage 1 has run.
        self.example = self.of(np.zeros(1, int))
        self.sample_bytes = sum(x.nbytes for x in self.example.values())

    def of(self, indices: np.ndarray, data: Tensor | None = None) -> Features:
        """`data` is those samples, if they have been read."""
        if self.cache is None:
            return self.encode(self.dataset.load(indices).data if data is None else data)
        rows = torch.from_numpy(indices).to(next(iter(self.cache.values())).device)
        return {name: x.index_select(0, rows) for name, x in self.cache.items()}

    def held(self, turn: int, rows: range, indices: np.ndarray, data: Tensor | None) -> Features:
        """As `of`, for some `rows` of a batch that stays the same until `turn` changes."""
        recut = any(old != rows and old.start in rows for old in self.kept)  # After running out of memory.
        if turn != self.turn or recut:
            self.turn, self.kept = turn, {}
        if rows not in self.kept:
            # A view, such as a class token, would hold on to all of its layer's output.
            self.kept[rows] = {name: x.clone() for name, x in self.of(indices, data).items()}
        return self.kept[rows]

    def room(self) -> Features:
        """Unset features for every sample."""
        return {name: x.new_empty((len(self.dataset), *x.shape[1:])) for name, x in self.example.items()}

    def fill(self) -> None:
        cache = self.room()
        with progress("Encoding real samples", len(self.dataset)) as advance:
            for part in even_parts(len(self.dataset), CHUNK):
                for name, x in self.of(np.arange(part.start, part.stop)).items():
                    cache[name][part] = x
                advance(part.stop - part.start)
        self.cache = cache
