"""Stage 2: generate from pure noise, and match the samples to real ones in frozen feature spaces."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from priming.core import distributed
from priming.core.console import progress
from priming.core.data.dataset import Batch, Condition, map_condition, take
from priming.core.evaluation.references import published
from priming.core.features.encoders import Features
from priming.core.features.scales import CALIBRATION_CHUNK, CALIBRATION_SAMPLES
from priming.core.losses import Frechet, Matched
from priming.core.losses.frechet import FrechetSettings
from priming.core.matching import DistributionMatching
from priming.core.randomness import Draws
from priming.core.recipe import PosttrainSettings
from priming.core.task import Model, Task
from priming.core.train.compiling import compile_blocks, compiled
from priming.core.train.memory import even_parts
from priming.core.train.real_features import RealFeatures
from priming.core.train.stage import Charge, Stage, add_stats, named

Match = Callable[[Features], Matched]
Scales = list[Mapping[str, float | Tensor]]
CACHE_SHARE = 0.15
"""Of the free memory, that the features of the whole data set may take."""


class Groups(NamedTuple):
    """Some groups of an update: real samples' numbers `[groups, real]`, and one condition for each group."""

    indices: np.ndarray
    condition: Condition
    data: Tensor | None
    """The real samples `[groups, real, ...]`, if the update needs them."""

    def part(self, rows: slice) -> "Groups":
        data = None if self.data is None else self.data[rows]
        return Groups(self.indices[rows], take(self.condition, rows), data)


class Posttrain(Stage):
    """Matching always sees whole groups. Only the passes through the networks are cut to fit the memory."""

    name = "posttrain"
    settings: PosttrainSettings

    def __init__(self, task: Task, model: Model) -> None:
        super().__init__(task, model, task.recipe.posttrain.groups)
        self.active = self.settings.most(self.settings.active)
        objective = self.settings.objective
        built = Frechet(objective.decay) if isinstance(objective, FrechetSettings) else objective
        self.pooled = isinstance(built, Frechet)
        encoders = task.encoders(self.device, self.bf16)
        self.matching = DistributionMatching(encoders, built, self.settings.scale)
        self.real = RealFeatures(self.dataset, self._encode_real)

    def networks(self) -> dict[str, nn.Module]:
        return super().networks() | named(self.settings.encoders, self.matching.encoders)

    def held_bytes(self) -> int:
        # Pair-RMS holds the references and reals of all groups; the Fréchet loss, all their active samples.
        s = self.settings
        groups = len(self.rows) if self.pooled or s.scale == "pair-rms" else 1
        samples = 2 * self.active + (0 if self.pooled else s.most(s.reference) + s.real)
        cached = len(self.dataset) * self._caches()
        return super().held_bytes() + (groups * samples + cached) * self.real.sample_bytes

    def set_up(self, state: dict[str, Any] | None) -> None:
        if self._caches():
            self.real.fill()
        if state is not None:
            self.restore(state)
        elif self.pooled:
            self._warm_up()
        elif self.settings.scale == "calibrated":
            self._calibrate()

    def rehearse(self, charge: Charge) -> None:
        one = partial(self.real.of, np.zeros(1, int))
        if self.pooled:
            charge(self._warm_up_updates(), partial(self._measure_moments, 0, self._publish_moments()))
            return
        if self._caches():
            charge(len(self.dataset), one)
            self.real.cache = self.real.room()
        if self.settings.scale == "calibrated":
            count, size = (min(len(self.dataset), n) for n in (CALIBRATION_SAMPLES, CALIBRATION_CHUNK))
            chunk = {name: x.expand(size, -1, -1) for name, x in self.real.example.items()}
            charge(count, one)
            charge(count / size, partial(self.matching.calibration.observe, chunk))
        self.rows = range(1)

    @property
    def replays(self) -> bool:
        return self.together > self.micro_batch

    @property
    def together(self) -> int:
        """The active samples that are matched together, and need one graph or else a replay."""
        # The largest share decides for the Fréchet loss, whose collective must come at one point for all.
        groups = -(-self.batch // distributed.world_size()) if self.pooled else 1
        return groups * self.active

    def compile(self) -> None:
        super().compile()
        encoders: Any = self.matching.encoders
        for encoder in encoders:
            compile_blocks(encoder)
            encoder.read = compiled(encoder.read)

    def state(self) -> dict[str, Any]:
        return self.matching.get_extra_state()

    def restore(self, state: dict[str, Any]) -> None:
        self.matching.set_extra_state(state)

    def fetch(self, step: int) -> Groups:
        indices = self.dataset.draw_groups(self.draws(step).key, self.batch, self.settings.real)[self.rows]
        spared = (self.pooled and not self.model.codec.stochastic) or self.real.cache is not None
        if spared and not self.settings.multistep:
            return Groups(indices, self.dataset.conditions(indices[:, 0]), None)
        data, condition = self.pinned(self.dataset.load(indices.ravel()))
        first = slice(None, None, self.settings.real)
        return Groups(indices, take(condition, first), data.unflatten(0, indices.shape))

    def accumulate(self, fetched: Groups, step: int) -> dict[str, Tensor]:
        s, draws = self.settings, self.draws(step)
        if self.model.codec.stochastic:
            assert fetched.data is not None
            data, condition = self.model.codec.draw(
                self.on_device(Batch(fetched.data, fetched.condition)), draws
            )
            fetched = Groups(fetched.indices, condition, data)
        groups = fetched._replace(condition=self._embed(fetched.condition))
        sums: dict[str, Tensor] = {}
        if self.pooled:
            # Every process computes the loss of the whole batch, and its own samples' part of the gradient.
            noise = self.model.noise(draws, "active", s.active)
            loss, stats = self._descend(noise, groups.condition, self.matching.compare_moments, 1, last=True)
            add_stats(sums, loss, stats, 1)
            return sums

        # Pair-RMS needs all groups at once. Calibrated scales let large maps be held a part at a time.
        everything = self._targets(groups, draws, step) if s.scale == "pair-rms" else None
        scales = self._scales(*everything, step) if everything else None
        parts = even_parts(len(self.rows), max(1, self.micro_batch // self.active))
        for part in parts:
            some = groups.part(part)
            if everything:
                reference, real = (_rows(side, part) for side in everything)
            else:
                reference, real = self._targets(some, draws[part], step)
            known = scales or self._scales(reference, real, step)
            match = partial(self._compare, reference=reference, real=real, scales=known, step=step)
            inputs = self._inputs(some, draws[part], "active", s.counts(s.active, step))
            weight = self.weight(len(some.indices))
            add_stats(sums, *self._descend(inputs, some.condition, match, weight, part == parts[-1]), weight)
            del reference, real, match  # Before the next part's are made.
        return sums

    def _targets(self, groups: Groups, draws: Draws, step: int) -> tuple[Features, Features]:
        """The features of the groups' references, and of their real samples."""
        counts = self.settings.counts(self.settings.reference, step)
        reference = self._generate(self._inputs(groups, draws, "reference", counts), groups.condition)
        if groups.data is None or self.real.cache is not None:
            return reference, _grouped(self.real.of(groups.indices.ravel()), len(groups.indices))
        return reference, _grouped(self.real.encode(groups.data.flatten(0, 1)), len(groups.indices))

    @torch.no_grad()
    def _inputs(self, groups: Groups, draws: Draws, role: str, counts: list[int]) -> Tensor:
        """`[groups, samples, ...]`: noise or, below level 1, the group's real samples in turn, corrupted."""
        noise = self.model.noise(draws, role, sum(counts))
        if not self.settings.multistep:
            return noise
        assert groups.data is not None
        turns = torch.arange(sum(counts)) % self.settings.real
        with self.autocast():
            clean = self.model.codec.encode(groups.data.flatten(0, 1).to(self.device))
        clean = clean.unflatten(0, groups.indices.shape)[:, turns]
        levels = noise.new_tensor(np.repeat(self.settings.multistep.levels, counts))
        return clean.lerp(noise, levels.view(-1, *[1] * (noise.ndim - 2)))

    def _sets(self, features: Features, samples: int, step: int) -> list[Features]:
        """A group's samples as they are matched: all together, or level by level."""
        if not self.settings.multistep or self.settings.multistep.pooled:
            return [features]
        edges = accumulate(self.settings.counts(samples, step), initial=0)
        return [{name: x[:, a:b] for name, x in features.items()} for a, b in pairwise(edges)]

    def _scales(self, reference: Features, real: Features, step: int) -> Scales:
        return [self.matching.scales(x, real) for x in self._sets(reference, self.settings.reference, step)]

    def _compare(
        self, active: Features, reference: Features, real: Features, scales: Scales, step: int
    ) -> Matched:
        s = self.settings
        sets = zip(self._sets(active, s.active, step), self._sets(reference, s.reference, step), strict=True)
        terms = [self.matching.compare(*pair, real, scale) for pair, scale in zip(sets, scales, strict=True)]
        stats = {name: torch.stack([term.stats[name] for term in terms]).mean() for name in terms[0].stats}
        return Matched(torch.stack([term.loss for term in terms]).mean(), stats)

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
                matched = match(_grouped(self._forward(self.network, flat, repeated), len(noise)))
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
        return _grouped(_join(self._forward(network, flat[p], take(repeated, p)) for p in parts), len(noise))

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

    def _caches(self) -> bool:
        reused = self.settings.steps * len(self.rows) * self.settings.real > 2 * len(self.dataset)
        fits = len(self.dataset) * self.real.sample_bytes < CACHE_SHARE * self.free_memory()
        return reused and fits and not (self.pooled or self.model.codec.stochastic)

    def _calibrate(self) -> None:
        indices = self.dataset.subset(self.recipe.seed, CALIBRATION_SAMPLES)
        with progress("Calibrating", len(indices)) as advance:
            for part in even_parts(len(indices), CALIBRATION_CHUNK):
                self.matching.calibration.observe(self.real.of(indices[part]))
                advance(part.stop - part.start)

    def _warm_up(self) -> None:
        """Set both sides' moments from batches like training's, so that their groups have the same shares."""
        real_known = self._publish_moments()
        with progress("Measuring moments", self._warm_up_updates()) as advance:
            for update in range(self._warm_up_updates()):
                self._measure_moments(update, real_known)
                advance()

    def _warm_up_updates(self) -> int:
        assert isinstance(self.settings.objective, FrechetSettings)
        return -(-self.settings.objective.warmup // (self.batch * self.settings.active))

    def _publish_moments(self) -> bool:
        """Set the real moments from the task's published statistics, if it has them for every branch."""
        judges = self.task.published_targets()
        for judge, (name, x) in zip(judges, self.real.example.items(), strict=False):
            if x.is_meta:
                self.matching.frechet(name).observe(x, "real")
            else:
                self.matching.frechet(name).set_real(*published(judge, self.task.resolution).summary[1:3])
        return bool(judges)

    def _measure_moments(self, update: int, real_known: bool) -> None:
        draws, active = self.draws(update), self.settings.active
        indices = self.dataset.draw_groups((*draws.key, "moments"), self.batch, active)[self.rows]
        condition = self._embed(self.dataset.conditions(indices[:, 0]))
        for name, x in self._generate(self.model.noise(draws, "moments", active), condition).items():
            self.matching.frechet(name).observe(x)
        if not real_known:
            for name, x in self.real.of(indices.ravel()).items():
                self.matching.frechet(name).observe(x, "real")


def _repeat(condition: Condition, samples: int) -> Condition:
    return map_condition(lambda x: x.repeat_interleave(samples, 0), condition)


def _rows(features: Features, part: slice) -> Features:
    return {name: x[part] for name, x in features.items()}


def _grouped(features: Features, groups: int) -> Features:
    return {name: x.unflatten(0, (groups, -1)) for name, x in features.items()}


def _join(parts: Iterable[Features]) -> Features:
    found = list(parts)
    return found[0] if len(found) == 1 else {name: torch.cat([f[name] for f in found]) for name in found[0]}
