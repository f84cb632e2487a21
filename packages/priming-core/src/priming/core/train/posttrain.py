"""Stage 2: generate from pure noise, and match the samples to real ones in frozen feature spaces."""

from collections.abc import Mapping
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from priming.core import distributed
from priming.core.console import progress, warn
from priming.core.data.dataset import Batch, Condition, take
from priming.core.evaluation.references import published
from priming.core.features.encoders import Features
from priming.core.features.scales import CALIBRATION_CHUNK, CALIBRATION_SAMPLES, pair_sums, root_means
from priming.core.losses import Matched
from priming.core.losses.frechet import FrechetSettings
from priming.core.randomness import Draws
from priming.core.task import Model, Task
from priming.core.train.memory import even_parts
from priming.core.train.passes import Passes, grouped
from priming.core.train.real_features import RealFeatures
from priming.core.train.stage import Charge, add_stats

Scales = list[Mapping[str, float | Tensor]]
CACHE_SHARE = 0.15
"""Of the free memory, that the features of the whole data set may take."""
HOLD_SHARE = 0.5
"""Likewise, for those of the groups that are held for several updates."""


class Groups(NamedTuple):
    """Some groups of an update: real samples' numbers `[groups, real]`, and one condition for each group."""

    indices: np.ndarray
    condition: Condition
    data: Tensor | None
    """The real samples `[groups, real, ...]`, if the update needs them."""

    def part(self, rows: slice) -> "Groups":
        data = None if self.data is None else self.data[rows]
        return Groups(self.indices[rows], take(self.condition, rows), data)


class Posttrain(Passes):
    """Which samples an update matches, and on what scale."""

    def __init__(self, task: Task, model: Model) -> None:
        super().__init__(task, model)
        self.real = RealFeatures(self.dataset, self._encode_real)
        # Without references, this update's pair-RMS scales would need a replay. The last one's do as well.
        self.lags = self.settings.scale == "pair-rms" and not (self.settings.reference or self.is_frechet)
        self.last_sums: Tensor | None = None
        """The `pair_sums` of each set that was matched, over all processes: `[sets, branches, 2]`."""

    def held_bytes(self) -> int:
        # Pair-RMS holds the references and reals of all groups; the Fréchet loss, all their active samples.
        s = self.settings
        groups = len(self.rows) if self.is_frechet or (s.scale == "pair-rms" and not self.lags) else 1
        samples = 2 * self.active + (0 if self.is_frechet else s.most(s.reference) + s.real)
        kept = len(self.dataset) if self.caches else (len(self.rows) - groups) * s.real * self.holds
        return super().held_bytes() + (groups * samples + kept) * self.real.sample_bytes

    def set_up(self, state: dict[str, Any] | None) -> None:
        if self.caches:
            self.real.fill()
        elif self.settings.hold > 1 and not self.holds:
            reason = "do not fit in memory" if self._reusable else "cannot be reused with this codec or loss"
            warn(f"posttrain.hold saves nothing here: the real features {reason}.")
        if state is not None:
            self.restore(state)
        elif self.is_frechet:
            self._warm_up()
        elif self.lags:
            self._measure_scales()
        elif self.settings.scale == "calibrated":
            self._calibrate()

    def rehearse(self, charge: Charge) -> None:
        one = partial(self.real.of, np.zeros(1, int))
        if self.is_frechet:
            charge(self._warm_up_updates(), partial(self._measure_moments, 0, self._publish_moments()))
            return
        if self.caches:
            charge(len(self.dataset), one)
            self.real.cache = self.real.room()
        if self.settings.scale == "calibrated":
            count, size = (min(len(self.dataset), n) for n in (CALIBRATION_SAMPLES, CALIBRATION_CHUNK))
            chunk = {name: x.expand(size, -1, -1) for name, x in self.real.example.items()}
            charge(count, one)
            charge(count / size, partial(self.matching.calibration.observe, chunk))
        self.rows = range(1)
        if self.lags:
            charge(self.batch, self._measure_scales)

    def typical(self, phase: range) -> dict[int, float]:
        if not self.holds:
            return super().typical(phase)
        hold = self.settings.hold
        first, share = -(-phase.start // hold) * hold, -(-len(phase) // hold) / len(phase)
        return {first: share, first + 1: 1 - share}

    def state(self) -> dict[str, Any]:
        return self.matching.get_extra_state() | {"last_sums": self.last_sums}

    def restore(self, state: dict[str, Any]) -> None:
        self.matching.set_extra_state(state)
        self.last_sums = state["last_sums"].to(self.device) if self.lags else None

    def fetch(self, step: int) -> Groups:
        s = self.settings
        indices = self.dataset.draw_groups(self.draws(step // s.hold).key, self.batch, s.real)[self.rows]
        known = self.real.cache is not None or (self.holds and step % s.hold)
        if (known or (self.is_frechet and not self.model.codec.stochastic)) and not s.multistep:
            return Groups(indices, self.dataset.conditions(indices[:, 0]), None)
        data, condition = self.pinned(self.dataset.load(indices.ravel()))
        return Groups(indices, take(condition, slice(None, None, s.real)), data.unflatten(0, indices.shape))

    def accumulate(self, fetched: Groups, step: int) -> dict[str, Tensor]:
        s, draws = self.settings, self.draws(step)
        groups = self._prepared(fetched, draws)
        sums: dict[str, Tensor] = {}
        if self.is_frechet:
            # Every process computes the loss of the whole batch, and its own samples' part of the gradient.
            noise = self.model.noise(draws, "active", s.active)
            loss, stats = self._descend(noise, groups.condition, self.matching.compare_moments, 1, last=True)
            add_stats(sums, loss, stats, 1)
            return sums

        # Pair-RMS needs all groups at once. Scales known beforehand let large maps be held a part at a time.
        parts, everything = self._parts(), None
        scales: Scales | None = None
        if self.last_sums is not None:
            scales = [root_means(self.real.example, each) for each in self.last_sums]
        elif s.scale == "pair-rms":
            everything = self._targets(groups, draws, step)
            scales = self._scales(*everything, s.reference, step)
        measured: list[Tensor] = []
        for part in parts:
            some = groups.part(part)
            if everything:
                reference, real = (_rows(side, part) for side in everything)
            else:
                reference, real = self._targets(some, draws[part], step)
            match = partial(self._compare, reference, real, scales, step, measured)
            inputs = self._inputs(some, draws[part], "active", s.counts(s.active, step))
            weight = self.weight(len(some.indices))
            add_stats(sums, *self._descend(inputs, some.condition, match, weight, part == parts[-1]), weight)
            del reference, real, match  # Before the next part's are made.
        if self.lags:
            self.last_sums = distributed.total(torch.stack(measured).sum(0))
        return sums

    def _parts(self) -> list[slice]:
        return even_parts(len(self.rows), max(1, self.micro_batch // self.active))

    def _prepared(self, fetched: Groups, draws: Draws) -> Groups:
        """With the codec's draws made, and the conditions as the generator takes them."""
        if self.model.codec.stochastic:
            assert fetched.data is not None
            batch = self.model.codec.draw(self.on_device(Batch(fetched.data, fetched.condition)), draws)
            fetched = Groups(fetched.indices, batch.condition, batch.data)
        return fetched._replace(condition=self._embed(fetched.condition))

    def _targets(self, groups: Groups, draws: Draws, step: int) -> tuple[Features, Features]:
        """The features of the groups' references, which are empty if there are none, and of their reals."""
        s, reference = self.settings, {}
        if s.reference:
            inputs = self._inputs(groups, draws, "reference", s.counts(s.reference, step))
            reference = self._generate(inputs, groups.condition)
        data = None if groups.data is None else groups.data.flatten(0, 1)
        read = partial(self.real.held, step // s.hold, draws.rows) if self.holds else self.real.of
        return reference, grouped(read(groups.indices.ravel(), data), len(groups.indices))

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

    def _scales(self, generated: Features, real: Features, samples: int, step: int) -> Scales:
        return [self.matching.scales(x, real) for x in self._sets(generated, samples, step)]

    def _pair_sums(self, active: Features, real: Features, step: int) -> Tensor:
        return torch.stack([pair_sums(x, real) for x in self._sets(active, self.settings.active, step)])

    def _compare(
        self,
        reference: Features,
        real: Features,
        scales: Scales | None,
        step: int,
        measured: list[Tensor],
        active: Features,
    ) -> Matched:
        """The loss. What the next update's scales need is added to `measured`."""
        s = self.settings
        sets = self._sets(active, s.active, step)
        references = self._sets(reference, s.reference, step)
        scales = scales or self._scales(reference or active, real, s.reference or s.active, step)
        if self.lags:
            measured.append(self._pair_sums(active, real, step))
        terms = [
            self.matching.compare(x, others or None, real, scale)
            for x, others, scale in zip(sets, references, scales, strict=True)
        ]
        stats = {name: torch.stack([term.stats[name] for term in terms]).mean() for name in terms[0].stats}
        return Matched(torch.stack([term.loss for term in terms]).mean(), stats)

    @cached_property
    def caches(self) -> bool:
        """Whether all real samples are encoded at the start."""
        s, turns = self.settings, self.settings.steps / (self.settings.hold if self._holding_fits else 1)
        reused = turns * len(self.rows) * s.real > 2 * len(self.dataset)
        fits = len(self.dataset) * self.real.sample_bytes < CACHE_SHARE * self.free_memory()
        return reused and fits and self._reusable

    @cached_property
    def holds(self) -> bool:
        """Whether a held group's real features are kept from one update to the next."""
        return self.settings.hold > 1 and self._reusable and self._holding_fits and not self.caches

    @property
    def _reusable(self) -> bool:
        return not (self.is_frechet or self.model.codec.stochastic)

    @property
    def _holding_fits(self) -> bool:
        return len(self.rows) * self.settings.real * self.real.sample_bytes < HOLD_SHARE * self.free_memory()

    def _measure_scales(self) -> None:
        """The first update has none before it, so its own scales are measured ahead."""
        draws, found = self.draws(0), []
        groups, counts = self._prepared(self.fetch(0), draws), self.settings.counts(self.settings.active, 0)
        for part in self._parts():
            some = groups.part(part)
            active = self._generate(self._inputs(some, draws[part], "active", counts), some.condition)
            found.append(self._pair_sums(active, self._targets(some, draws[part], 0)[1], 0))
        self.last_sums = distributed.total(torch.stack(found).sum(0))
        self.real.kept.clear()  # They were not encoded quite as an update, or a resumed one, would.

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


def _rows(features: Features, part: slice) -> Features:
    return {name: x[part] for name, x in features.items()}
