"""Predicting frame after frame, each from the last few, with predictions fed back as latents."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from priming.core.flow import euler_step
from priming.core.randomness import Draws
from priming.world.data import Windows
from priming.world.model import WorldModel

Predictor = Callable[[Tensor, tuple[Tensor, Tensor]], Tensor]
"""The next latent, from noise and `(history, actions)`."""


def roll(predict: Predictor, history: Tensor, actions: Tensor, noises: Iterable[Tensor]) -> Iterator[Tensor]:
    """A latent for each noise. `actions [batch, time, columns]` start at the first frame of `history`."""
    for step, noise in enumerate(noises):
        latent = predict(noise, (history, actions[:, step : step + history.shape[1]])).float()
        history = torch.cat([history[:, 1:], latent[:, None]], 1)
        yield latent


def last_frame(noise: Tensor, condition: tuple[Tensor, Tensor]) -> Tensor:
    return condition[0][:, -1]


def flow(denoise: Predictor, steps: int) -> Predictor:
    """Euler's method from noise level 1 to 0, with a network that predicts the clean latent."""

    def predict(x: Tensor, condition: tuple[Tensor, Tensor]) -> Tensor:
        for step in range(steps):
            x = euler_step(x, denoise(x, condition), step, steps)
        return x

    return predict


class Chunk(NamedTuple):
    """Frames `start` to `stop` of an episode, which are predicted from the real ones before them."""

    episode: int
    start: int
    stop: int


class Rollouts:
    """Of a data set's episodes. A frame's noise and posterior sample follow from the seed and its place."""

    def __init__(self, model: WorldModel, windows: Windows, seed: int, chunk: int) -> None:
        """With a `chunk` of 0, an episode is predicted to its end from its first frames."""
        self.model, self.windows, self.seed, self.chunk = model, windows, seed, chunk

    def chunks(self, episodes: Iterable[int]) -> Iterator[Chunk]:
        for episode in episodes:
            length = self.windows.clips[episode].length
            for start in range(self.model.history, length, size := self.chunk or length):
                yield Chunk(episode, start, min(start + size, length))

    def real(self, episode: int, start: int, stop: int) -> Tensor:
        """The latents of those frames."""
        stored = self.windows.frames(episode, start, stop)
        frames = zip(stored.split(1), range(start, stop), strict=True)
        return torch.cat([self.model.codec.latents(x, self._draws(episode, frame)) for x, frame in frames])

    def actions(self, chunk: Chunk) -> Tensor:
        return self.windows.moves(chunk.episode, chunk.start - self.model.history, chunk.stop - 1)

    @torch.no_grad()
    def steps(
        self, predict: Predictor, chunks: list[Chunk], actions: list[Tensor] | None = None
    ) -> Iterator[Tensor]:
        """A latent of each chunk at a time, to the end of the longest. `actions` replace their own."""
        model = self.model
        history = torch.stack([self.real(e, start - model.history, start) for e, start, _ in chunks])
        moves = torch.nn.utils.rnn.pad_sequence(actions or [*map(self.actions, chunks)], batch_first=True)
        noises = (
            torch.cat([model.noise(self._draws(e, start + step), "sample") for e, start, _ in chunks])
            for step in range(max(stop - start for _, start, stop in chunks))
        )
        yield from roll(predict, history, moves.to(model.device), noises)

    def predict(
        self, predict: Predictor, chunks: list[Chunk], actions: list[Tensor] | None = None
    ) -> list[Tensor]:
        """The latents `[frames, ...]` of each chunk."""
        latents = torch.stack(list(self.steps(predict, chunks, actions)), 1)
        return [x[: stop - start] for x, (_, start, stop) in zip(latents, chunks, strict=True)]

    @torch.no_grad()
    def pairs(self, episode: int) -> Iterator[Tensor]:
        """Each frame's truth and prediction as images `[2, 3, size, size]`. The first frames are given."""
        decode = self.model.codec.decode
        for latent in self.real(episode, 0, self.model.history).split(1):
            yield decode(latent).expand(2, -1, -1, -1)
        for chunk in self.chunks([episode]):
            for frame, latent in enumerate(self.steps(self.model.generator, [chunk]), chunk.start):
                yield decode(torch.cat([self.real(episode, frame, frame + 1), latent]))

    def _draws(self, episode: int, frame: int) -> Draws:
        return Draws((self.seed, episode, frame), range(1), self.model.device)
