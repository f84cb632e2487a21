"""Windows of episodes: some frames with their actions, and the frame that follows."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from priming.core.console import warn
from priming.core.data.dataset import Batch, Dataset
from priming.core.errors import UserError
from priming.core.randomness import seeds
from priming.world.cache import Clip, FrameCache, digest
from priming.world.conventions import Convention, Kind, convert
from priming.world.episodes.source import Damaged, Episode

NAMED = 20
"""How many faulty episodes a warning names. A file in the cache lists them all."""


class Windows(Dataset):
    """Every window that lies within one episode. A sample's group is its episode.

    Attributes:
        actions: those of all the clips, end to end, in the `convention`.
        read: `read(clip, start, count)` gives frames as the codec stores them.
    """

    def __init__(
        self,
        name: str,
        clips: Sequence[Clip],
        read: Callable[[Clip, int, int], np.ndarray],
        history: int,
        kind: Kind,
        origin: str,
        held_out: bool = False,
    ) -> None:
        self.name, self.clips, self.read, self.history, self.held_out = name, clips, read, history, held_out
        self.convention: Convention
        self.convention, self.actions = convert(
            kind, origin, np.concatenate([c.actions for c in clips]), name
        )
        lengths = np.array([clip.length for clip in clips])
        self.counts = lengths - history
        self.first_window, self.first_action = (np.cumsum(x) - x for x in (self.counts, lengths - 1))
        self.groups = np.repeat(np.arange(len(clips)), self.counts)
        self.fingerprint = digest([(clip.checksum, clip.length) for clip in clips])

    def frames(self, episode: int, start: int, stop: int) -> Tensor:
        return torch.from_numpy(self.read(self.clips[episode], start, stop - start))

    def moves(self, episode: int, start: int, stop: int) -> Tensor:
        """The actions that lead out of those frames."""
        first = self.first_action[episode]
        return torch.from_numpy(self.actions[first + start : first + stop])

    def load(self, indices: np.ndarray) -> Batch:
        episodes = self.groups[indices]
        places = list(zip(episodes.tolist(), (indices - self.first_window[episodes]).tolist(), strict=True))
        frames = torch.from_numpy(
            np.stack([self.read(self.clips[e], t, self.history + 1) for e, t in places])
        )
        actions = torch.stack([self.moves(e, t, t + self.history) for e, t in places])
        return Batch(frames[:, -1].contiguous(), (frames[:, :-1], actions))

    def draw_samples(self, seed: int, step: int, count: int) -> np.ndarray:
        """As in the paper, an epoch takes one window from each episode, placed uniformly."""
        epochs, places = np.divmod(np.arange(step * count, (step + 1) * count), len(self.clips))
        parts = []
        for epoch in np.unique(epochs).tolist():
            rng = np.random.default_rng(seeds(seed, "epoch", epoch))
            episodes = rng.permutation(len(self.clips))[places[epochs == epoch]]
            starts = np.random.default_rng(seeds(seed, "starts", epoch, step)).integers(self.counts[episodes])
            parts.append(self.first_window[episodes] + starts)
        return np.concatenate(parts)


def usable_clips(
    cache: FrameCache, episodes: Sequence[Episode], history: int, workers: int, where: str, limit: int | None
) -> list[Clip]:
    """The first `limit` episodes that hold a window. Those passed over on the way are named and counted."""
    clips: list[Clip] = []
    problems: list[str] = []
    done, limit = 0, limit or len(episodes)
    while some := episodes[done : done + limit - len(clips)]:
        done += len(some)
        for episode, clip in zip(some, cache.clips(some, workers), strict=True):
            if isinstance(clip, Damaged):
                problems.append(f"{episode.name}: {clip}")
            elif clip.length <= history:
                problems.append(f"{clip.name}: it has {clip.length} frames, and a window takes {history + 1}")
            else:
                clips.append(clip)
    clips, odd = of_one_width(clips)
    _report(problems + odd, f"of {done:,} episodes in {where} left out", cache.folder)
    _report([f"{c.name}: {c.fault}" for c in clips if c.fault], "cut to what both have", cache.folder)
    if not clips:
        raise UserError(f"There is no usable episode in {where}.")
    return clips


def of_one_width(clips: list[Clip]) -> tuple[list[Clip], list[str]]:
    """Those whose actions have the commonest width, and what is wrong with the others."""
    widths = Counter(clip.actions.shape[1] for clip in clips)
    width = max(widths, key=widths.__getitem__, default=0)
    odd = [c for c in clips if c.actions.shape[1] != width]
    problems = [f"{c.name}: its actions are {c.actions.shape[1]} wide, and most are {width}" for c in odd]
    return [c for c in clips if c.actions.shape[1] == width], problems


def _report(lines: list[str], what: str, folder: Path) -> None:
    rest = []
    if len(lines) > NAMED:
        file = folder / f"episodes-{digest(lines)[:8]}.txt"
        file.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="backslashreplace")
        rest = [f"and {len(lines) - NAMED:,} more, listed in {file}"]
    if lines:
        warn("\n  ".join([f"{len(lines):,} {what}:", *lines[:NAMED], *rest]))
