"""Stage 1: corrupt a sample, and regress the clean one."""

import numpy as np
import torch
from torch import Tensor

from priming.core.corruption import pair_noise
from priming.core.data.dataset import Batch, take
from priming.core.losses.reconstruction import reconstruction_loss
from priming.core.recipe import PretrainSettings
from priming.core.task import Model, Task
from priming.core.train.memory import even_parts
from priming.core.train.stage import Stage, add_stats


class Pretrain(Stage):
    name = "pretrain"
    settings: PretrainSettings

    def __init__(self, task: Task, model: Model) -> None:
        super().__init__(task, model, task.recipe.pretrain.batch)
        # Pairing looks at the whole batch, or its result would depend on the number of processes.
        self.loaded = range(self.batch) if self.settings.pair_noise else self.rows

    def fetch(self, step: int) -> tuple[np.ndarray, Batch]:
        indices = self.dataset.draw_samples(self.recipe.seed, step, self.batch)[self.loaded]
        return indices, self.pinned(self.dataset.load(indices))

    def accumulate(self, fetched: tuple[np.ndarray, Batch], step: int) -> dict[str, Tensor]:
        indices, batch = fetched
        data, condition = self.on_device(batch)
        draws = self.draws(step, self.loaded)
        with torch.no_grad():
            clean = self.model.codec.encode(self.task.augment(data, draws))
            noise = self.model.noise(draws, "noise")
            if self.settings.pair_noise:
                mine = slice(self.rows.start, self.rows.stop)
                noise = pair_noise(clean, noise, torch.from_numpy(self.dataset.groups[indices]))[mine]
                clean, condition, draws = clean[mine], take(condition, mine), draws[mine]
            corrupted = self.settings.corruption(clean, noise, draws)

        sums: dict[str, Tensor] = {}
        parts = even_parts(len(clean), self.micro_batch)
        for part in parts:
            with self.backward_pass(last=part == parts[-1]):
                with self.autocast():
                    prediction = self.network(corrupted.input[part], self.model.embed(take(condition, part)))
                loss, stats = reconstruction_loss(
                    prediction, clean[part], corrupted.weight[part], self.settings.adaptive
                )
                (loss * self.weight(len(prediction))).backward()
            add_stats(sums, loss, stats, self.weight(len(prediction)))
        return sums

    def probe(self, samples: int) -> Tensor:
        condition = self.on_device(self.dataset.load(np.zeros(samples, int))).condition
        noise = self.model.noise(self.draws(0, range(samples)), "probe")
        return self.model.generator(noise, self.model.embed(condition))
