"""`evaluate`: the common scores on held-out captions, and the CLIP score."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from priming.core import distributed
from priming.core.console import printable, progress
from priming.core.errors import UserError
from priming.core.evaluation import references
from priming.core.evaluation.scorer import Scorer
from priming.core.features.clip import Clip
from priming.core.pictures import to_bytes
from priming.core.precision import full_precision
from priming.core.task import Model
from priming.core.train.memory import even_parts
from priming.t2i.model import TextModel
from priming.t2i.task import TextTask

CLIP = "clip"


class TextScorer(Scorer):
    """Adds `clip_score`: 100 x the mean cosine between an image and its prompt, with negative ones as 0.

    `real_clip_score` is that of the data's own images, for the same captions.
    """

    task: TextTask

    def __init__(self, task: TextTask, model: TextModel | None) -> None:
        asked = task.recipe.evaluate
        others = tuple(name for name in asked.metrics if name != CLIP)
        if unknown := sorted(set(others) - set(known := task.metrics(model))):
            raise UserError(
                f"There is no metric {unknown[0]!r}. The metrics are: {', '.join([*known, CLIP])}."
            )
        settings = asked.model_copy(update={"metrics": others or ("fd",)})
        inner = TextTask(task.recipe.model_copy(update={"evaluate": settings}))
        inner.device = task.device
        super().__init__(inner, model)
        self.pairs = self.real or task.open_dataset(held_out=True)
        self.clip = Clip(asked.clip).to(task.device) if CLIP in asked.metrics else None
        self.vectors: dict[str, Tensor] = {}

    def score_model(self, model: Model, seeds: Sequence[int]) -> dict[str, Any]:
        assert isinstance(model, TextModel)
        settings = self.task.recipe.evaluate
        sampler = model.sampler(settings.steps)
        result = super().score_model(model, seeds)
        result["sampler"] = sampler.describe()
        if self.clip is None:
            return result
        num, rows = settings.num, distributed.share(settings.num)
        prompts = self.task.prompts_like(self.pairs, num)[rows.start : rows.stop]
        scores = [self._similarity(model.stream(prompts, sampler, s, rows.start), prompts) for s in seeds]
        picks = self.pairs.subset(0, num)
        references.check_count(len(picks))
        picks = self.pairs.readable(picks[distributed.share(len(picks))])
        images = (self.task.images(self.pairs.load(picks[p]).data) for p in even_parts(len(picks), 50))
        real = self._similarity(images, self.pairs.captions(picks))
        for each, score in zip(result.get("per_seed", ()), scores, strict=False):
            each |= {"clip_score": score, "real_clip_score": real}
        result["metrics"] |= {"clip_score": statistics.fmean(scores), "real_clip_score": real}
        return result | {"clip": {"name": settings.clip, "captions": self.pairs.name}}

    def _similarity(self, batches: Iterable[Tensor], prompts: list[str]) -> float:
        assert self.clip
        device, done = self.task.device, 0
        total = torch.zeros((), dtype=torch.float64, device=device)
        with progress("CLIP score", len(prompts)) as advance:
            for images in batches:
                some = prompts[done : done + len(images)]
                with full_precision(device):
                    seen = self.clip.images(to_bytes(images.to(device)) / 255)
                    if new := sorted(set(some) - self.vectors.keys()):
                        self.vectors |= dict(zip(new, self.clip.texts(new), strict=True))
                read = torch.stack([self.vectors[prompt] for prompt in some])
                total += (seen * read).sum(1).clamp(min=0).sum()
                done += len(images)
                advance(len(images))
        total, count = distributed.total(torch.stack([total, total.new_tensor(done)]))
        return float(100 * total / count)

    def format(self, result: dict[str, Any]) -> str:
        judge = f"\nThe CLIP score is from {result['clip']['name']}." if "clip" in result else ""
        return super().format(result) + printable(judge)
