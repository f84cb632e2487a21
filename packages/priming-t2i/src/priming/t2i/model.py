"""A trained text-to-image model: images from prompts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from priming.core.console import warn
from priming.core.data.dataset import Condition
from priming.core.errors import UserError
from priming.core.randomness import Draws
from priming.core.recipe_files import validate
from priming.core.snapshot import Snapshot
from priming.core.task import Model
from priming.t2i.generator import Architecture, Generator
from priming.t2i.samplers import LEVELS, Text, few_steps, flow
from priming.t2i.text import TextEncoder

BATCH_TOKENS = 2**14


class Sampler(NamedTuple):
    """Either the `levels` of a few steps, or the `guidance` of a flow."""

    steps: int
    levels: tuple[float, ...] | None = None
    guidance: float | None = None

    def describe(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value is not None}


ONE_STEP = Sampler(1, LEVELS[1])


class TextModel(Model):
    """`generator(x, (text, mask))`, and `encode(prompts)` to make that condition."""

    task = "t2i"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self.architecture = a = validate(config["architecture"], Architecture)
        self.shape = (3, a.resolution, a.resolution)
        self.generator, self.text = Generator(a), TextEncoder(a.text)

    @classmethod
    def snapshot(cls, source: str | Path, weights: str | None = None) -> Snapshot:
        from priming.t2i.released import locate_flow_model

        return super().snapshot(locate_flow_model(source) or source, weights)

    @classmethod
    def convert(cls, file: Path) -> Snapshot:
        from priming.t2i.released import read_checkpoint

        return read_checkpoint(file)

    def sample(
        self,
        prompts: str | Iterable[str],
        num: int | None = None,
        seed: int = 0,
        steps: int | None = None,
        guidance: float | None = None,
    ) -> Tensor:
        """Images `[num, 3, size, size]` in [0, 1], which take the prompts in turn; by default one each."""
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        if not prompts or (num is not None and num < 1):
            raise UserError("Ask for at least one prompt and one image.")
        sampler = self.sampler(steps, guidance)
        self.text.tokenise.survey(prompts, "prompts")
        in_turn = [prompts[i % len(prompts)] for i in range(num or len(prompts))]
        return torch.cat(list(self.stream(in_turn, sampler, seed)))

    def sampler(self, steps: int | None = None, guidance: float | None = None) -> Sampler:
        """By default one step or, for a flow model, its authors' settings."""
        if settings := self.config.get("flow"):
            steps = settings["steps"] if steps is None else steps
            guidance = settings["guidance"] if guidance is None else guidance
            if steps < 1 or not math.isfinite(guidance):
                raise UserError("A flow model needs at least one step, and a finite guidance.")
            return Sampler(steps, guidance=guidance)
        if guidance is not None:
            raise UserError("Guidance is only for MiniT2I's flow models. A Priming model uses none.")
        steps = 1 if steps is None else steps
        trained = tuple(self.config["recipe"]["posttrain"].get("multistep", {}).get("levels", [1.0]))
        if (levels := trained if len(trained) == steps else LEVELS.get(steps)) is None:
            raise UserError(f"This model samples in 1 to 4 steps, and not in {steps}.")
        if self.config["stage"] == "pretrain":
            trained = (1.0,)
        if unseen := [level for level in levels if level not in trained]:
            warn(
                f"Stage 2 did not train this model at the levels {unseen}, so {steps} steps may be worse "
                "than one. posttrain.multistep trains them."
            )
        return Sampler(steps, levels)

    def stream(
        self, prompts: Sequence[str], sampler: Sampler = ONE_STEP, seed: int = 0, first: int = 0
    ) -> Iterator[Tensor]:
        """Images `first` onward, one a prompt, in batches. Image i always has the same noise."""
        draws = Draws((seed,), range(first, first + len(prompts)), self.device)
        batch = min(64, max(1, BATCH_TOKENS // (self.architecture.side**2 + self.architecture.text.length)))
        for start in range(0, len(prompts), batch):
            part = slice(start, start + batch)
            yield self.generate(self.encode(prompts[part]), draws[part], sampler)

    def encode(self, prompts: Sequence[str]) -> Text:
        """The generator's condition for each prompt."""
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
        with self.autocast():
            text, mask = self.embed(tuple(x.to(self.device) for x in self.text.tokenise(list(places))))
        rows = [places[prompt] for prompt in prompts]
        return text[rows], mask[rows]

    def embed(self, condition: Condition) -> Text:
        """From tokens or their stored embeddings, and a mask, no longer than the model's text."""
        text, mask = condition
        text = text.float() if text.is_floating_point() else self.text(text, mask)
        padding = self.architecture.text.length - text.shape[1]
        return F.pad(text, (0, 0, 0, padding)), F.pad(mask, (0, padding))

    def blank_condition(self, rows: int) -> Text:
        text = self.architecture.text
        return torch.zeros(rows, text.length, text.features), torch.ones(rows, text.length, dtype=torch.bool)

    @torch.no_grad()
    def generate(self, condition: Condition, draws: Draws, sampler: Sampler = ONE_STEP) -> Tensor:
        def noise(step: int) -> Tensor:
            return self.noise(draws, f"sample {step}")

        with self.autocast():
            text = self.embed(condition)
            if sampler.guidance is None:
                output = few_steps(self.generator, text, sampler.levels or LEVELS[1], noise)
            else:
                output = flow(self.generator, text, noise(0), sampler.steps, sampler.guidance)
        return self.codec.finish(output)
