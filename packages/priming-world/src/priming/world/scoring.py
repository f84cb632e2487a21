"""The paper's protocol: chunks of predicted frames against the decoded real ones, for several predictors."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from itertools import islice

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from priming.core import distributed
from priming.core.console import progress
from priming.core.errors import UserError
from priming.core.precision import full_precision
from priming.core.randomness import seeds
from priming.world.judges import FVD_CLIPS, FVD_FRAMES, Judges, Tally, distances
from priming.world.rollout import Chunk, Predictor, Rollouts

SHUFFLED = "shuffled_actions"
CHUNKS = 32
"""Rolled out together."""
FRAMES = 8
"""Decoded together."""
TIMED = 40
"""The most frames of the first episode that are timed."""


def video_episodes(rollouts: Rollouts) -> list[int]:
    """Those that FVD takes."""
    return np.flatnonzero(rollouts.windows.counts >= FVD_FRAMES)[:FVD_CLIPS].tolist()


@torch.no_grad()
def score(
    rollouts: Rollouts, predictors: Mapping[str, Predictor], judges: Judges
) -> dict[str, dict[str, float]]:
    """Each predictor's scores, in fp32. Under torchrun, every process calls this and takes some episodes."""
    windows, decode = rollouts.windows, rollouts.model.codec.decode
    tallies, target, filmed = {name: Tally() for name in predictors}, Tally(), set(video_episodes(rollouts))
    mine = distributed.share(len(windows.clips))
    chunks = rollouts.chunks(mine)
    with (
        full_precision(rollouts.model.device),
        progress("Scoring", int(windows.counts[mine].sum())) as advance,
    ):
        while batch := list(islice(chunks, CHUNKS)):
            latents = {
                name: rollouts.predict(
                    predict, batch, _shuffled(rollouts, batch) if name == SHUFFLED else None
                )
                for name, predict in predictors.items()
            }
            for row, episode, start, part in _pieces(batch):
                place = start - windows.history if episode in filmed else None
                real = decode(rollouts.real(episode, start, start + part.stop - part.start))
                target.observe(judges, real, place)
                for name, tally in tallies.items():
                    if not (predicted := decode(latents[name][row][part])).isfinite().all():
                        raise UserError(f"The predictions of {name} are not finite, so there is no score.")
                    tally.compare(episode, judges.compare(predicted, real))
                    tally.observe(judges, predicted, place)
                advance(len(real))
    target, tallies = _gathered(target), {name: _gathered(tally) for name, tally in tallies.items()}
    found = distances(judges, tallies, target)
    return {name: tally.means() | found[name] for name, tally in tallies.items()}


@torch.no_grad()
def time_per_frame(rollouts: Rollouts, predictors: Mapping[str, Predictor]) -> dict[str, dict[str, float]]:
    """At batch 1 in fp32. As in the paper, the whole includes decoding the first frames and the targets."""
    model, history = rollouts.model, rollouts.model.history
    stop = min(rollouts.windows.clips[0].length, history + TIMED)
    chunks = [c._replace(stop=min(c.stop, stop)) for c in rollouts.chunks([0]) if c.start < stop]

    def milliseconds(work: Callable[[Chunk], object]) -> float:
        work(Chunk(0, history, history + 1))  # The first call at a new shape is slow.
        started = _clock(model.device)
        for chunk in chunks:
            work(chunk)
        return 1000 * (_clock(model.device) - started) / (stop - history)

    def network(predict: Predictor) -> float:
        return milliseconds(lambda chunk: rollouts.predict(predict, [chunk]))

    with full_precision(model.device):
        each = milliseconds(lambda chunk: [model.codec.decode(x) for x in rollouts.real(*chunk).split(1)])
        networks = {name: network(predict) for name, predict in predictors.items()}
    decoding = each * (1 + stop / (stop - history))
    return {
        name: {"ms_per_frame": ms + decoding, "network_ms_per_frame": ms} for name, ms in networks.items()
    }


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _pieces(chunks: list[Chunk]) -> Iterator[tuple[int, int, int, slice]]:
    """A chunk's row, its episode, and a few of its frames: the first's number, and their places in it."""
    for row, (episode, start, stop) in enumerate(chunks):
        for first in range(0, stop - start, FRAMES):
            yield row, episode, start + first, slice(first, min(first + FRAMES, stop - start))


def _shuffled(rollouts: Rollouts, chunks: list[Chunk]) -> list[Tensor]:
    """For each chunk, as many actions as it has, from random places in all the episodes."""
    everything = rollouts.windows.actions

    def draw(chunk: Chunk) -> Tensor:
        rng = np.random.default_rng(seeds(rollouts.seed, SHUFFLED, *chunk))
        return torch.from_numpy(everything[rng.integers(len(everything), size=len(rollouts.actions(chunk)))])

    return [draw(chunk) for chunk in chunks]


def _gathered(tally: Tally) -> Tally:
    tallies = [tally.finish()] * distributed.world_size()
    if len(tallies) > 1:
        dist.all_gather_object(tallies, tally)
    return reduce(Tally.merge, tallies)
