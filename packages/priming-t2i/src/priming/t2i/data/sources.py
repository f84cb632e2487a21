"""Which pairs a recipe's `data` table stands for."""

from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from priming.core.errors import UserError
from priming.t2i.data.folders import Folder
from priming.t2i.data.garments import Garments
from priming.t2i.data.pairs import LAYOUTS, Blank, Mixture, Pairs
from priming.t2i.data.shards import open_shards
from priming.t2i.recipe import TextData

CC12M = 7_081_720
"""The pairs that the paper's authors could download."""


class Sources:
    """Without `decode`, the pairs are only counted, and the paper's data is assumed if there is no path."""

    def __init__(self, settings: TextData, size: int, decode: bool = True) -> None:
        self.settings, self.size, self.decode = settings, size, decode
        self.cache = settings.cache or user_cache_path("priming")

    @property
    def has_parts(self) -> bool:
        """Whether the data has the folders that the recipe names. If it has none, it is read as one set."""
        s = self.settings
        if s.path is None:
            return not s.packaged
        return any(
            (s.path / name).exists() for name in (s.pretraining, *(x.folder for x in s.mixture)) if name
        )

    def main(self, held_out: bool = False) -> Pairs:
        s = self.settings
        if s.path is None and s.packaged:
            return Garments(self.size, held_out)
        if s.path is None:
            return Blank("the mixture", np.arange(s.draws or CC12M), self.size)
        if not (s.mixture and self.has_parts):
            if s.pretraining and self.has_parts:
                raise UserError("With data.pretraining, name the other folders of the data in data.mixture.")
            return self._open(s.path, held_out)
        parts = [(self._open(s.path / source.folder, held_out), source.weight) for source in s.mixture]
        parts = [part for part in parts if part[0].held_out] or parts
        sources, weights = zip(*parts, strict=True)
        draws = (not sources[0].held_out and s.draws) or sum(map(len, sources))
        return Mixture(f"a mixture in {s.path}", sources, weights, draws)

    def pretraining(self) -> Pairs | None:
        """What stage 1 reads before fine-tuning, unless that is the main set."""
        s = self.settings
        if not (s.pretraining and self.has_parts):
            return None
        return (
            self._open(s.path / s.pretraining, False)
            if s.path
            else Blank("CC12M", np.arange(CC12M), self.size)
        )

    def _open(self, path: Path, held_out: bool) -> Pairs:
        if not path.exists():
            raise UserError(f"{path} does not exist. {LAYOUTS}")
        if shards := open_shards(path, held_out, self.size, self.cache):
            return shards
        if not path.is_dir():
            raise UserError(f"{path} is neither a folder nor an uncompressed .tar shard. {LAYOUTS}")
        folder = Folder(path, held_out)
        if self.decode:
            folder.decode(self.size, self.settings.cache)
        return folder
