"""The parts of a text-to-image run."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from priming.core.console import say
from priming.core.data.dataset import Batch, map_condition
from priming.core.evaluation.scorer import Scorer
from priming.core.pictures import save_grid
from priming.core.precision import wants_bf16
from priming.core.randomness import Draws
from priming.core.storage import write_text
from priming.core.task import Need, Task
from priming.core.train.flops import flop_counter
from priming.t2i.data.dataset import CaptionedImages, Outline
from priming.t2i.data.embeddings import Embeddings
from priming.t2i.data.pairs import Blank, Pairs, digest
from priming.t2i.data.sources import Sources
from priming.t2i.model import TextModel
from priming.t2i.recipe import TextRecipe
from priming.t2i.sampling import PROMPTS
from priming.t2i.text import BYTES, TextEncoder

SURVEYED = 200_000
"""Of a set with more captions than this whose embeddings are not stored, a tenth as many are measured."""


class TextTask(Task[TextRecipe, CaptionedImages, TextModel]):
    recipe_type = TextRecipe
    model_type = TextModel

    def open_dataset(self, held_out: bool) -> CaptionedImages:
        self.data_path()
        pairs = Sources(self.recipe.data, self.resolution).main(held_out)
        return CaptionedImages(pairs, self.recipe.model.text, self.recipe.data.merge_captions)

    @cached_property
    def dataset(self) -> CaptionedImages:
        """With its text prepared, and with a fingerprint that also covers what comes before fine-tuning."""
        data, dataset = self.recipe.data, self.open_dataset(held_out=False)
        if (data.mixture or data.pretraining) and not Sources(data, self.resolution).has_parts:
            say(f"{dataset.name} has none of the folders that the recipe names, so it is read as one set.")
        self._prepare_text(dataset, self._reads(self._early is not None)[1])
        if self._early:
            self._prepare_text(self._early, self._reads(True)[0])
            dataset.fingerprint = digest(dataset.fingerprint.encode(), self._early.fingerprint.encode())
        return dataset

    def dataset_at(self, step: int) -> CaptionedImages:
        finetune = self.recipe.pretrain.finetune
        if not finetune or step >= finetune.start:
            return self.dataset
        return (self._outlines[0] if isinstance(self.dataset, Outline) else self._early) or self.dataset

    def outline(self) -> CaptionedImages:
        return self._outlines[1]

    def needs(self, last: str) -> list[Need]:
        return [*super().needs(last), *filter(None, [self.recipe.model.text.download])]

    def preparation_flops(self) -> dict[str, int]:
        if not (count := sum(len(x.distinct[0]) for x in self._outlines if x and x.stored)):
            return {}
        with torch.device("meta"):
            encoder = TextEncoder(self.recipe.model.text)
            tokens = torch.zeros(1, encoder.settings.length, dtype=torch.long)
        with flop_counter() as counter:
            encoder(tokens, tokens)
        return {"text": count * counter.get_total_flops()}

    def augment(self, batch: Batch, draws: Draws) -> Batch:
        text, mask = batch.condition
        kept = draws.uniform("caption", 1) >= self.recipe.pretrain.caption_drop
        return batch._replace(condition=(text, mask & kept))

    def preview(self, model: TextModel | None, path: Path) -> None:
        """A row for each of up to ten captions. A row of real images repeats them if it has too few."""
        # On a CPU, each large image takes seconds.
        count, columns = (
            (10, 8) if self.resolution <= 128 else (2, 2) if self.device.type == "cpu" else (8, 4)
        )
        dataset = self.dataset
        picks = dataset.draw_groups((0, "preview"), min(count, len(dataset)), columns)
        picks = dataset.readable(picks.ravel()).reshape(picks.shape)
        captions = dataset.captions(picks[:, 0])
        if model is None:
            alone = (picks == picks[:, :1]).all()
            picks = picks[:, :1] if alone else picks
            images = dataset.load(picks.ravel()).data / 255
            write_text(path.with_name(PROMPTS), "".join(" ".join(c.split()) + "\n" for c in captions))
        else:
            draws, rows = Draws((0,), range(picks.size), model.device), []
            for row, first in enumerate(picks[:, :1]):
                text = map_condition(lambda x: x.to(model.device), dataset.conditions(first.repeat(columns)))
                rows.append(model.generate(text, draws[row * columns : (row + 1) * columns]))
            images = torch.cat(rows)
        save_grid(path, images, picks.shape[1], captions)

    def prompts_like(self, real: CaptionedImages | None, num: int) -> list[str]:
        """The data's captions in a fixed random order, over again if there are too few."""
        if real is None:  # Only its statistics are being compared with, and those hold no captions.
            real = self.open_dataset(held_out=True)
        captions = real.captions(real.subset(0, num))
        return [captions[index % len(captions)] for index in range(num)]

    def samples_like(
        self, model: TextModel, real: CaptionedImages | None, num: int, seed: int, rows: range
    ) -> Iterator[Tensor]:
        if not rows:
            return iter(())
        prompts = self.prompts_like(real, num)[rows.start : rows.stop]
        return model.stream(prompts, model.sampler(self.recipe.evaluate.steps), seed, rows.start)

    def scorer(self, model: TextModel | None) -> Scorer:
        from priming.t2i.evaluation import TextScorer

        return TextScorer(self, model)

    @cached_property
    def _early(self) -> CaptionedImages | None:
        """What stage 1 reads before fine-tuning, if that is another set."""
        pairs = self.recipe.pretrain.steps and Sources(self.recipe.data, self.resolution).pretraining()
        return CaptionedImages(pairs, self.recipe.model.text, merge=False) if pairs else None

    @cached_property
    def _outlines(self) -> tuple[Outline | None, Outline]:
        """Of `_early` and of `dataset`."""

        def outline(pairs: Pairs, reads: int, merge: bool) -> Outline:
            found = Outline(Blank(pairs.name, pairs.keys, self.resolution), self.recipe.model.text, merge)
            found.stored = self._stores_text(found, reads)
            return found

        sources = Sources(self.recipe.data, self.resolution, decode=False)
        early = sources.pretraining() if self.recipe.pretrain.steps else None
        before, after = self._reads(early is not None)
        main = outline(sources.main(), after, self.recipe.data.merge_captions)
        return outline(early, before, False) if early else None, main

    def _reads(self, has_early: bool) -> tuple[int, int]:
        """How many captions the run takes from the set before fine-tuning, and from the main one."""
        first, second = self.recipe.pretrain, self.recipe.posttrain
        early = len(first.phases()[0]) if has_early else 0
        return early * first.batch, (first.steps - early) * first.batch + second.steps * second.groups

    def _stores_text(self, dataset: CaptionedImages, reads: int) -> bool:
        text, count = self.recipe.model.text, len(dataset.distinct[0])
        fits = 2 * count * text.length * text.features <= self.recipe.data.text_cache * 1e9
        return text.name != BYTES and fits and reads > count

    def _prepare_text(self, dataset: CaptionedImages, reads: int) -> None:
        stores, picks, what = self._stores_text(dataset, reads), dataset.distinct[0], "distinct captions"
        if not stores and len(picks) > SURVEYED:  # They are in the order of their hashes, which is random.
            picks, what = np.sort(picks[: SURVEYED // 10]), f"captions sampled from {len(picks):,}"
        captions = dataset.captions(picks)
        lengths = dataset.tokenise.survey(captions, what, advice=True)
        if stores:
            cache = Sources(self.recipe.data, self.resolution).cache
            bf16 = wants_bf16(self.recipe.precision, self.device)
            dataset.embeddings = Embeddings(
                self.recipe.model.text, captions, lengths, cache, self.device, bf16
            )
