"""Stage 1: corrupt a sample, and regress the clean one."""

import numpy as np
import torch
from torch import Tensor, nn

from priming.core.corruption import Corrupted, Corruption, pair_noise
from priming.core.data.dataset import Batch, Condition, take
from priming.core.losses import Matched
from priming.core.losses.reconstruction import random_boxes, reconstruction_loss
from priming.core.plugins import Plugin
from priming.core.randomness import Draws
from priming.core.recipe import PretrainSettings
from priming.core.task import Model, Task
from priming.core.train.compiling import compile_blocks, compiled
from priming.core.train.memory import even_parts
from priming.core.train.perceptual import Perceptual
from priming.core.train.stage import Charge, Stage, add_stats, named


class Pretrain(Stage):
    name = "pretrain"
    settings: PretrainSettings

    def __init__(self, task: Task, model: Model) -> None:
        super().__init__(task, model, task.recipe.pretrain.batch)
        s = self.settings
        # Pairing looks at the whole batch, or its result would depend on the number of processes.
        self.loaded = range(self.batch) if s.pair_noise else self.rows
        self.corrupt = s.corruption.build(Corruption) if isinstance(s.corruption, Plugin) else s.corruption  # type: ignore[type-abstract]
        self.teacher = task.teacher(self.device, self.bf16)
        self.perceptual = Perceptual(s.perceptual, s.adaptive, self.device, self.bf16)

    def networks(self) -> dict[str, nn.Module]:
        teacher = {"teacher": self.teacher} if self.teacher else {}
        return (
            super().networks() | teacher | named(self.settings.perceptual.encoders, self.perceptual.encoders)
        )

    def rehearse(self, charge: Charge) -> None:
        self.rows = self.loaded = range(1)

    def compile(self) -> None:
        super().compile()
        for network in filter(None, [self.teacher, *self.perceptual.encoders]):
            compile_blocks(network)
        self.perceptual.compare = compiled(self.perceptual.compare)

    def fetch(self, step: int) -> tuple[np.ndarray, Batch]:
        """The samples' groups, and the samples."""
        dataset = self.task.dataset_at(step)
        indices = dataset.draw_samples(self.recipe.seed, step, self.batch)[self.loaded]
        return dataset.groups[indices], self.pinned(dataset.load(indices))

    def accumulate(self, fetched: tuple[np.ndarray, Batch], step: int) -> dict[str, Tensor]:
        groups, batch = fetched
        draws = self.draws(step, self.loaded)
        with torch.no_grad():
            data, condition = self.model.codec.draw(self.task.augment(self.on_device(batch), draws), draws)
            clean = self.model.codec.encode(data)
            noise = self.model.noise(draws, "noise")
            if self.settings.pair_noise:
                mine = slice(self.rows.start, self.rows.stop)
                noise = pair_noise(clean, noise, torch.from_numpy(groups))[mine]
                clean, condition, draws = clean[mine], take(condition, mine), draws[mine]
            corrupted = self.corrupt(clean, noise, draws)

        sums: dict[str, Tensor] = {}
        parts = even_parts(len(clean), self.micro_batch)
        for part in parts:
            weight, some = self.weight(len(clean[part])), Corrupted(*(x[part] for x in corrupted))
            with self.backward_pass(last=part == parts[-1]):
                with self.autocast():
                    loss, stats = self._loss(some, clean[part], take(condition, part), draws[part])
                (loss * weight).backward()
            add_stats(sums, loss, stats, weight)
        return sums

    def probe(self, samples: int) -> Matched:
        data, condition = self.on_device(self.task.dataset_at(0).load(np.zeros(samples, int)))
        clean, draws = self.model.codec.encode(data), self.draws(0, range(samples))
        return self._loss(self.corrupt(clean, clean, draws), clean, condition, draws)

    def _loss(self, corrupted: Corrupted, clean: Tensor, condition: Condition, draws: Draws) -> Matched:
        prediction = self.network(corrupted.input, self.model.embed(condition))
        with torch.no_grad():
            target = self.teacher(clean) if self.teacher else clean
        terms = [reconstruction_loss(prediction, target, corrupted.weight, self.settings.adaptive)]
        if self.perceptual.encoders:
            predicted, wanted = self.model.codec.decode(prediction), self.model.codec.images(clean)
            boxes = random_boxes(draws.uniform("crop", 4), *wanted.shape[-2:])
            terms += self.perceptual(predicted, wanted, boxes, corrupted.weight, corrupted.level)
        stats = {name: value for term in terms for name, value in term.stats.items()}
        return Matched(torch.stack([term.loss for term in terms]).sum(), stats)
