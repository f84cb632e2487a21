"""Pairs as the trainer reads them."""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from priming.core.data.dataset import Batch, Dataset
from priming.core.errors import UserError
from priming.core.randomness import seeds
from priming.t2i.data.embeddings import Embeddings
from priming.t2i.data.pairs import Pairs
from priming.t2i.text import TextSettings, Tokeniser

TRIES = 1000


class CaptionedImages(Dataset):
    """A condition is `(tokens, mask)` or, once there are `embeddings`, `(text, mask)`.

    With `merge`, the images that share a caption are one group. Otherwise each pair is its own.
    """

    def __init__(self, pairs: Pairs, text: TextSettings, merge: bool) -> None:
        self.name, self.held_out, self.fingerprint = pairs.name, pairs.held_out, pairs.fingerprint
        self.pairs, self.tokenise, self.merge = pairs, Tokeniser(text), merge
        self.groups = self.distinct[1] if merge else np.arange(len(pairs), dtype=np.uint32)
        self.embeddings: Embeddings | None = None

    @cached_property
    def distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """A sample for each distinct caption, and each sample's place among those."""
        return np.unique(self.pairs.keys, return_index=True, return_inverse=True)[1:]

    def captions(self, indices: np.ndarray) -> list[str]:
        return [self.pairs.caption(index) for index in indices.tolist()]

    def readable(self, indices: np.ndarray) -> np.ndarray:
        """The samples that `load` gives for these."""
        return np.array([self._readable(index)[0] for index in indices.tolist()])

    def load(self, indices: np.ndarray) -> Batch:
        read = cache(self._readable)  # A small group is asked for the same image many times.
        found, images = zip(*map(read, indices.tolist()), strict=True)
        return Batch(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), self._text(found))

    def draw_groups(self, key: tuple[int | str, ...], count: int, size: int) -> np.ndarray:
        if self.merge and len(self.distinct[0]) < len(self):
            return super().draw_groups(key, count, size)
        rng = np.random.default_rng(seeds(*key, "groups"))  # Millions of groups of one are not worth listing.
        return np.resize(rng.choice(len(self), min(count, len(self)), replace=False), count)[:, None].repeat(
            size, 1
        )

    def _text(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        if self.embeddings:
            return self.embeddings.of(self.distinct[1][list(indices)])
        return self.tokenise([self.pairs.caption(index) for index in indices])

    def _readable(self, index: int) -> tuple[int, np.ndarray]:
        """The sample or, if its image is damaged, the next whole one: of its group, if that has any."""
        if (image := self.pairs.image(index)) is not None:
            return index, image
        alike = np.flatnonzero(self.groups == self.groups[index])[:TRIES].tolist()
        for other in chain(alike, ((index + step) % len(self) for step in range(1, min(TRIES, len(self))))):
            if (image := self.pairs.image(other)) is not None:
                return other, image
        raise UserError(f"{min(TRIES, len(self)):,} images in a row of {self.name} cannot be read.")


class Outline(CaptionedImages):
    """For `plan`, which has no tokeniser: every caption is taken to be of full length."""

    stored = False

    def _text(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        text = self.tokenise.settings
        mask = torch.ones(len(indices), text.length, dtype=torch.bool)
        return torch.zeros(*mask.shape, text.features) if self.stored else mask.long(), mask
