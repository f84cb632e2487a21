"""Stage 2: generate from pure noise, and match the samples to real ones in frozen feature spaces."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from priming.core import distributed
from priming.core.console import progress
from priming.core.data.dataset import Condition, map_condition, take
from priming.core.features.encoders import Features
from priming.core.features.scales import CALIBRATION_CHUNK, CALIBRATION_SAMPLES
from priming.core.losses import Frechet, Matched
from priming.core.losses.frechet import FrechetSettings
from priming.core.matching import DistributionMatching
from priming.core.randomness import Draws
from priming.core.recipe import PosttrainSettings
from priming.core.task import Model, Task
from priming.core.train.memory import even_parts, free_memory
from priming.core.train.stage import Stage, add_stats

Match = Callable[[Features], Matched]


class Groups(NamedTuple):
    """Some groups of an update: real samples' numbers `[groups, real]`, and one condition for each group."""

    indices: np.ndarray
    condition: Condition
    data: Tensor | None
    """The real samples `[groups, real, ...]`, unless their features are not needed or are cached."""

    def part(self, rows: slice) -> "Groups":
        data = None if self.data is None else self.data[rows]
        return Groups(self.indices[rows], take(self.condition, rows), data)


class Posttrain(Stage):
    """Matching always sees whole groups. Only the passes through the networks are cut to fit the memory."""

    name = "posttrain"
    settings: PosttrainSettings

    def __init__(self, task: Task, model: Model) -> None:
        super().__init__(task, model, task.recipe.posttrain.groups)
        objective = self.settings.objective
        built = Frechet(objective.decay) if isinstance(objective, FrechetSettings) else objective
        self.pooled = isinstance(built, Frechet)
        self.matching = DistributionMatching(task.encoders(), built, self.settings.scale).to(self.device)
        self.cache: Features | None = None
        # Encoding a sample now also shows up a faulty encoder before stage 1 has run.
        self.feature_bytes = sum(x.nbytes for x in self._features_of(np.zeros(1, int)).values())

    def start(self, state: dict[str, Any] | None) -> None:
        s, feature_bytes = self.settings, self.feature_bytes
        # Pair-RMS holds the references and reals of all groups; the Fréchet loss, all their active samples.
        # Otherwise one group is held while the next is made.
        held = len(self.rows) if self.pooled or s.scale == "pair-rms" else 2
        self.prepare(held * (2 * s.active + s.reference + s.real) * feature_bytes)
        reused = s.steps * len(self.rows) * s.real > 2 * len(self.dataset)
        fits = len(self.dataset) * feature_bytes < 0.15 * free_memory(self.device)
        if reused and fits and not self.pooled:
            self._fill_cache()
        if state is not None:
            self.restore(state)
        elif isinstance(s.objective, FrechetSettings):
            self._warm_up(s.objective.warmup)
        elif s.scale == "calibrated":
            self._calibrate()
        if self.compiles:
            # Encoders share one `forward`, which is compiled for each with and without a graph, in two sizes.
            config = torch._dynamo.config
            config.recompile_limit = max(config.recompile_limit, 8 * len(self.matching.encoders))
            for encoder in self.matching.encoders:
                encoder.compile()

    def state(self) -> dict[str, Any]:
        return self.matching.get_extra_state()

    def restore(self, state: dict[str, Any]) -> None:
        self.matching.set_extra_state(state)

    def fetch(self, step: int) -> Groups:
        indices = self.dataset.draw_groups(self.draws(step).key, self.batch, self.settings.real)[self.rows]
        condition = self.dataset.load(indices[:, 0]).condition
        if self.pooled or self.cache is not None:
            return Groups(indices, condition, None)
        data = self.pinned(self.dataset.load(indices.ravel())).data
        return Groups(indices, condition, data.unflatten(0, indices.shape))

    def accumulate(self, fetched: Groups, step: int) -> dict[str, Tensor]:
        s, draws = self.settings, self.draws(step)
        groups = fetched._replace(condition=self._embed(fetched.condition))
        sums: dict[str, Tensor] = {}
        if self.pooled:
            # Every process computes the loss of the whole batch, and its own samples' part of the gradient.
            noise = self.model.noise(draws, "active", s.active)
            loss, stats = self._descend(noise, groups.condition, self.matching.compare_moments, 1, last=True)
            add_stats(sums, loss, stats, 1)
            return sums

        parts = even_parts(len(self.rows), max(1, self.micro_batch // s.active))
        for part, match in zip(parts, self._matchers(groups, draws, parts), strict=True):
            noise = self.model.noise(draws[part], "active", s.active)
            weight = self.weight(len(noise))
            loss, stats = self._descend(noise, take(groups.condition, part), match, weight, part == parts[-1])
            add_stats(sums, loss, stats, weight)
        return sums

    def _matchers(self, groups: Groups, draws: Draws, parts: list[slice]) -> Iterator[Match]:
        """Each part's loss against its references and reals, which are made when it is asked for."""

        def targets(part: slice) -> tuple[Features, Features]:
            noise = self.model.noise(draws[part], "reference", self.settings.reference)
            some = groups.part(part)
            return self._generate(noise, some.condition), self._real_groups(some)

        # Pair-RMS needs all groups at once. Calibrated scales let large maps be held a part at a time.
        everything = targets(slice(None)) if self.settings.scale == "pair-rms" else None
        shared = self.matching.scales(*everything) if everything else None
        for part in parts:
            reference, real = (_rows(side, part) for side in everything) if everything else targets(part)
            scales = shared or self.matching.scales(reference, real)
            yield partial(self.matching.compare, reference=reference, real=real, scales=scales)

    def probe(self, samples: int) -> Features:
        condition = self._embed(self.dataset.load(np.zeros(samples, int)).condition)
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
        # The largest share decides for the Fréchet loss, whose collective must come at one point for all.
        most = -(-self.batch // distributed.world_size()) * noise.shape[1] if self.pooled else len(flat)
        if most <= self.micro_batch:
            with self.backward_pass(last):
                matched = match(_grouped(self._forward(self.network, flat, repeated), len(noise)))
                (weight * matched.loss).backward()
            return matched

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

    def _forward(self, network: torch.nn.Module, noise: Tensor, condition: Condition) -> Features:
        with self.autocast():
            return self.matching.encode(self.model.codec.decode(network(noise, condition)))

    @torch.no_grad()
    def _generate(self, noise: Tensor, condition: Condition) -> Features:
        """Features `[groups, samples, positions, dim]` with no graph."""
        flat, repeated = noise.flatten(0, 1), _repeat(condition, noise.shape[1])
        network = getattr(self.network, "module", self.network)
        parts = even_parts(len(flat), self.micro_batch)
        return _grouped(_join(self._forward(network, flat[p], take(repeated, p)) for p in parts), len(noise))

    @torch.no_grad()
    def _real_features(self, data: Tensor) -> Features:
        """Real samples go through the codec too, so that the generator is not asked for what it loses."""
        codec, found = self.model.codec, []
        for part in even_parts(len(data), self.micro_batch):
            with self.autocast():
                images = codec.decode(codec.encode(data[part].to(self.device, non_blocking=True)))
                found.append(self.matching.encode(images))
        return _join(found)

    def _real_groups(self, groups: Groups) -> Features:
        if groups.data is None:
            return _grouped(self._features_of(groups.indices.ravel()), len(groups.indices))
        return _grouped(self._real_features(groups.data.flatten(0, 1)), len(groups.indices))

    def _features_of(self, indices: np.ndarray) -> Features:
        if self.cache is None:
            return self._real_features(self.dataset.load(indices).data)
        rows = torch.from_numpy(indices).to(self.device)
        return {name: x.index_select(0, rows) for name, x in self.cache.items()}

    @torch.no_grad()
    def _embed(self, condition: Condition) -> Condition:
        with self.autocast():
            return self.model.embed(map_condition(lambda x: x.to(self.device), condition))

    def _fill_cache(self) -> None:
        cache: Features = {}
        with progress("Encoding real samples", len(self.dataset)) as advance:
            for part in even_parts(len(self.dataset), CALIBRATION_CHUNK):
                for name, x in self._features_of(np.arange(part.start, part.stop)).items():
                    if name not in cache:
                        cache[name] = x.new_empty((len(self.dataset), *x.shape[1:]))
                    cache[name][part] = x
                advance(part.stop - part.start)
        self.cache = cache

    def _calibrate(self) -> None:
        indices = self.dataset.subset(self.recipe.seed, CALIBRATION_SAMPLES)
        with progress("Calibrating", len(indices)) as advance:
            for part in even_parts(len(indices), CALIBRATION_CHUNK):
                self.matching.calibration.observe(self._features_of(indices[part]))
                advance(part.stop - part.start)

    def _warm_up(self, samples: int) -> None:
        """Set both sides' moments from batches like training's, so that their groups have the same shares."""
        s = self.settings
        updates = -(-samples // (self.batch * s.active))
        with progress("Measuring moments", updates) as advance:
            for update in range(updates):
                draws = self.draws(update)
                indices = self.dataset.draw_groups((*draws.key, "moments"), self.batch, s.active)[self.rows]
                condition = self._embed(self.dataset.load(indices[:, 0]).condition)
                generated = self._generate(self.model.noise(draws, "moments", s.active), condition)
                for name, real in self._features_of(indices.ravel()).items():
                    self.matching.frechet(name).observe(real, "real")
                    self.matching.frechet(name).observe(generated[name])
                advance()


def _repeat(condition: Condition, samples: int) -> Condition:
    return map_condition(lambda x: x.repeat_interleave(samples, 0), condition)


def _rows(features: Features, part: slice) -> Features:
    return {name: x[part] for name, x in features.items()}


def _grouped(features: Features, groups: int) -> Features:
    return {name: x.unflatten(0, (groups, -1)) for name, x in features.items()}


def _join(parts: Iterable[Features]) -> Features:
    found = list(parts)
    return found[0] if len(found) == 1 else {name: torch.cat([f[name] for f in found]) for name in found[0]}
