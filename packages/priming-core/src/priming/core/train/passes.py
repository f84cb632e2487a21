"""Stage 2's passes through the generator, the codec and the encoders, cut into parts that fit the memory."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from priming.core import distributed
from priming.core.data.dataset import Condition, map_condition, take
from priming.core.features.encoders import Features
from priming.core.losses import Frechet, Matched, PairObjective
from priming.core.losses.frechet import FrechetSettings
from priming.core.matching import DistributionMatching
from priming.core.plugins import Plugin
from priming.core.recipe import PosttrainSettings
from priming.core.task import Model, Task
from priming.core.train.compiling import compile_blocks, compiled
from priming.core.train.memory import even_parts
from priming.core.train.stage import Stage, named

Match = Callable[[Features], Matched]


class Passes(Stage):
    """Matching always sees whole groups. Only the passes through the networks are cut."""

    name = "posttrain"
    settings: PosttrainSettings

    def __init__(self, task: Task, model: Model) -> None:
        super().__init__(task, model, task.recipe.posttrain.groups)
        self.active = self.settings.most(self.settings.active)
        objective: Any = self.settings.objective
        objective = objective.build(PairObjective) if isinstance(objective, Plugin) else objective  # type: ignore[type-abstract]
        built = Frechet(objective.decay) if isinstance(objective, FrechetSettings) else objective
        self.is_frechet = isinstance(built, Frechet)
        encoders = task.encoders(self.device, self.bf16)
        self.matching = DistributionMatching(encoders, built, self.settings.scale)

    def networks(self) -> dict[str, nn.Module]:
        return super().networks() | named(self.settings.encoders, self.matching.encoders)

    @property
    def replays(self) -> bool:
        return self.together > self.micro_batch

    @property
    def together(self) -> int:
        """The active samples that are matched together, and need one graph or else a replay."""
        # The largest share decides for the Fréchet loss, whose collective must come at one point for all.
        groups = -(-self.batch // distributed.world_size()) if self.is_frechet else 1
        return groups * self.active

    def compile(self) -> None:
        super().compile()
        # On a CPU, a decoder is nearly all convolutions, and takes minutes to compile.
        for network in self.model.codec.children() if self.device.type == "cuda" else ():
            compile_blocks(network)
        encoders: Any = self.matching.encoders
        for encoder in encoders:
            compile_blocks(encoder)
            encoder.read = compiled(encoder.read)

    def probe(self, samples: int) -> Features:
        condition = self._embed(self.dataset.conditions(np.zeros(samples, int)))
        noise = self.model.noise(self.draws(0, range(samples)), "probe")
        return self._forward(self.model.generator, noise, condition)

    def _descend(
        self,
        noise: Tensor,
        condition: Condition,
        match: Match,
        weight: float,
        last: bool,
    ) -> Matched:
        """Back-propagate `weight * match(features of the samples from noise [groups, samples, ...]).loss`."""
        flat, repeated = noise.flatten(0, 1), _repeat(condition, noise.shape[1])
        if not self.replays:
            with self.backward_pass(last):
                matched = match(grouped(self._forward(self.network, flat, repeated), len(noise)))
                (weight * matched.loss).backward()
            return matched._replace(loss=matched.loss.detach())

        # Too many for one graph: find the features' gradients first, then replay the samples in parts.
        features = {name: x.requires_grad_() for name, x in self._generate(noise, condition).items()}
        matched = match(features)
        gradients = [
            g.flatten(0, 1) for g in torch.autograd.grad(weight * matched.loss, [*features.values()])
        ]
        parts = even_parts(len(flat), self.micro_batch)
        for part in parts:
            with self.backward_pass(last and part == parts[-1]):
                replayed = self._forward(self.network, flat[part], take(repeated, part))
                torch.autograd.backward([*replayed.values()], [g[part] for g in gradients])
        return matched

    def _forward(self, network: nn.Module, noise: Tensor, condition: Condition) -> Features:
        with self.autocast():
            output = network(noise, condition)
            return self.matching.encode(self.model.codec.decode(output), output)

    @torch.no_grad()
    def _generate(self, noise: Tensor, condition: Condition) -> Features:
        """Features `[groups, samples, positions, dim]` with no graph."""
        flat, repeated = noise.flatten(0, 1), _repeat(condition, noise.shape[1])
        network = getattr(self.network, "module", self.network)
        parts = even_parts(len(flat), self.micro_batch)
        return grouped(_join(self._forward(network, flat[p], take(repeated, p)) for p in parts), len(noise))

    @torch.no_grad()
    def _encode_real(self, data: Tensor) -> Features:
        codec, found = self.model.codec, []
        for part in even_parts(len(data), self.micro_batch):
            with self.autocast():
                encoded = codec.encode(data[part].to(self.device, non_blocking=True))
                found.append(self.matching.encode(codec.images(encoded), encoded))
        return _join(found)

    @torch.no_grad()
    def _embed(self, condition: Condition) -> Condition:
        with self.autocast():
            return self.model.embed(map_condition(lambda x: x.to(self.device), condition))


def _repeat(condition: Condition, samples: int) -> Condition:
    return map_condition(lambda x: x.repeat_interleave(samples, 0), condition)


def grouped(features: Features, groups: int) -> Features:
    return {name: x.unflatten(0, (groups, -1)) for name, x in features.items()}


def _join(parts: Iterable[Features]) -> Features:
    found = list(parts)
    return found[0] if len(found) == 1 else {name: torch.cat([f[name] for f in found]) for name in found[0]}
