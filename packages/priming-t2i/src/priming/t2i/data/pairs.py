"""Images with captions, by number, wherever they are kept."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from priming.core.randomness import seeds

LAYOUTS = (
    "Accepted layouts: WebDataset .tar shards of images and .txt captions; images with .txt files beside "
    "them; or images with a metadata.csv or metadata.jsonl that has the columns file_name and text."
)


def caption_key(caption: str) -> int:
    return int.from_bytes(hashlib.blake2b(caption.encode(), digest_size=8).digest())


def digest(*parts: bytes | np.ndarray) -> str:
    state = hashlib.sha256()
    for part in parts:
        state.update(part if isinstance(part, bytes) else np.ascontiguousarray(part).data)
    return state.hexdigest()[:16]


class Pairs(ABC):
    """Several threads may read them at once.

    Attributes:
        keys: `[pairs]`, the `caption_key` of each.
        name, held_out, fingerprint: as of a `Dataset`.
    """

    name: str
    held_out: bool
    keys: np.ndarray
    fingerprint: str

    @abstractmethod
    def caption(self, index: int) -> str: ...

    @abstractmethod
    def image(self, index: int) -> np.ndarray | None:
        """uint8 `[size, size, 3]`, or `None` if it turns out to be unreadable."""

    def __len__(self) -> int:
        return len(self.keys)


class Mixture(Pairs):
    """A fixed list of draws, each from a source chosen by weight. A source repeats once it is used up."""

    def __init__(self, name: str, sources: Sequence[Pairs], weights: Sequence[float], draws: int) -> None:
        rng = np.random.default_rng(seeds("mixture"))
        self.name, self.sources, self.held_out = name, sources, all(each.held_out for each in sources)
        self.owners = rng.choice(len(sources), draws, p=np.divide(weights, sum(weights)))
        self.places, self.keys = np.empty(draws, np.int64), np.empty(draws, np.uint64)
        for number, source in enumerate(sources):
            own = self.owners == number
            self.places[own] = np.resize(rng.permutation(len(source)), own.sum())
            self.keys[own] = source.keys[self.places[own]]
        self.fingerprint = digest(*(each.fingerprint.encode() for each in sources), self.owners, self.places)

    def caption(self, index: int) -> str:
        return self.sources[self.owners[index]].caption(self.places[index])

    def image(self, index: int) -> np.ndarray | None:
        return self.sources[self.owners[index]].image(self.places[index])


class Blank(Pairs):
    """An outline, in which every image is black."""

    def __init__(self, name: str, keys: np.ndarray, size: int) -> None:
        self.name, self.keys, self.size, self.held_out, self.fingerprint = name, keys, size, False, ""

    def caption(self, index: int) -> str:
        return ""

    def image(self, index: int) -> np.ndarray:
        return np.zeros((self.size, self.size, 3), np.uint8)
