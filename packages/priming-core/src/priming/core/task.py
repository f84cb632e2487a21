"""What a task supplies. It gives parts, and never a loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from priming.core.codec import Codec
from priming.core.data.dataset import Batch, Condition, Dataset
from priming.core.distributed import pick_device
from priming.core.downloads import Download, locate_model
from priming.core.errors import UserError
from priming.core.evaluation.judges import Judge, Metric, View, common_metrics
from priming.core.features.encoders import Encoder, EncoderSettings
from priming.core.precision import autocast, wants_bf16
from priming.core.randomness import Draws
from priming.core.recipe import Recipe
from priming.core.snapshot import Snapshot, is_foreign

if TYPE_CHECKING:
    from priming.core.evaluation.scorer import Scorer

Need = EncoderSettings | Download


class Model(nn.Module):
    """A generator with what it needs to make samples. A task's subclass builds it from `config` alone.

    Attributes:
        generator: the bare network, `generator(x, condition)`.
        shape: of one sample of `x`.
        config: the model's description, as in `config.json`.
        weights: `"ema"` or `"online"`.
    """

    task: ClassVar[str]
    generator: nn.Module
    shape: tuple[int, ...]

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config, self.weights = config, config["weights"]
        self.codec = Codec()

    @classmethod
    def snapshot(cls, source: str | Path, weights: str | None = None) -> Snapshot:
        """Read a run folder, a model folder, a checkpoint of ours or of the paper's, or a hub id."""
        path = locate_model(source)
        return (
            cls.convert(path).offering(weights)
            if is_foreign(path)
            else Snapshot.load(path, cls.task, weights)
        )

    @classmethod
    def convert(cls, file: Path) -> Snapshot:
        """Read a file of weights that other code wrote."""
        raise UserError(f"{file} is not a Priming checkpoint. Give a run folder or a model folder.")

    @classmethod
    def load(
        cls, source: str | Path, weights: str | None = None, device: str | torch.device | None = None
    ) -> Self:
        snapshot = cls.snapshot(source, weights)
        try:
            with torch.random.fork_rng(devices=[]):
                model = cls(snapshot.config)
            model.weights = weights or model.weights
            model.generator.load_state_dict(snapshot.weights[model.weights])
        except (KeyError, TypeError, RuntimeError) as error:
            raise UserError(f"The weights and the description in {source} do not fit: {error}") from None
        return model.to(device or "cpu").eval()

    @property
    def device(self) -> torch.device:
        return next(self.generator.parameters()).device

    def autocast(self) -> torch.autocast:
        return autocast(self.device, wants_bf16(self.config["recipe"]["precision"], self.device))

    def embed(self, condition: Condition) -> Condition:
        """What the generator takes, from a condition as the data set gives it. Text would be encoded here."""
        return condition

    def blank_condition(self, rows: int) -> Condition:
        """Any condition that the generator takes, for `torch.export` to trace it with. Here, labels."""
        return torch.zeros(rows, dtype=torch.long)

    def noise(self, draws: Draws, purpose: str, *leading: int) -> Tensor:
        """`[rows, *leading, *shape]`."""
        return draws.normal(purpose, *leading, *self.shape).mul_(self.config["recipe"]["noise_std"])

    @torch.no_grad()
    def generate(self, condition: Condition, draws: Draws) -> Tensor:
        """One image in [0, 1], or other sample, for each row of a condition on the model's device."""
        with self.autocast():
            output = self.generator(self.noise(draws, "sample"), self.embed(condition))
            return self.codec.finish(output)


R = TypeVar("R", bound=Recipe)
D = TypeVar("D", bound=Dataset)
M = TypeVar("M", bound=Model)


class Task(ABC, Generic[R, D, M]):
    """The parts of a run under one recipe. `priming.core.commands.task_app` gives it the common verbs."""

    recipe_type: ClassVar[type[Recipe]]
    model_type: ClassVar[type[Model]]
    of_images: ClassVar[bool] = True
    """Otherwise samples are scored as they are, and not as 8-bit pictures."""

    def __init__(self, recipe: R) -> None:
        self.recipe = recipe

    @cached_property
    def dataset(self) -> D:
        return self.open_dataset(held_out=False)

    @abstractmethod
    def open_dataset(self, held_out: bool) -> D:
        """The training data or, if asked for and if there is any, data that never trains."""

    def dataset_at(self, step: int) -> D:
        """What an update of stage 1 reads. Before `pretrain.finetune`, that may be another, larger set."""
        return self.dataset

    def outline(self) -> D:
        """For `plan`: a data set of the right size and shapes. Override it if opening is slow."""
        return self.dataset

    def data_path(self) -> Path | None:
        """The user's data, or `None` for the packaged set."""
        if self.recipe.data.path is None and not self.recipe.data.packaged:
            raise UserError("Neither the recipe nor the model says where the data is. Give --data.")
        return self.recipe.data.path

    def needs(self, last: str) -> list[Need]:
        """The frozen networks and other files that training up to the stage `last` reads."""
        stages = self.recipe.stages(last)
        needs: list[Need] = [encoder for stage in stages for encoder in self.recipe.encoders(stage)]
        if "posttrain" in stages:
            needs += [judge.published[0] for judge in self.published_targets()]
            needs += self.scoring_needs() if self.recipe.evaluate.every else []
        return needs

    def scoring_needs(self) -> list[Need]:
        metrics = self.metrics(None).items()
        judges = [judge for name, m in metrics if name in self.recipe.evaluate.metrics for judge in m.judges]
        references = [] if self.recipe.evaluate.stats else [file for j in judges for file in j.published]
        return [*(judge.encoder for judge in judges), *references]

    @staticmethod
    def downloads(needs: Iterable[Need]) -> list[Download]:
        found = (need if isinstance(need, Download) else need.download for need in needs)
        return list(dict.fromkeys(filter(None, found)))

    def fetch(self, needs: list[Need]) -> None:
        """Get what is missing. Gated and small files come first, so that a refusal costs little."""
        missing = {need: file for need in needs for file in self.downloads([need]) if not file.cached()}
        for need in needs:
            if isinstance(need, EncoderSettings) and need not in missing:
                need.fetch()
        for need in sorted(missing, key=lambda need: (not missing[need].gated, missing[need].size or 0)):
            need.fetch()

    def check_init(self, there: dict[str, Any], here: dict[str, Any]) -> str | None:
        """The key in which the config of a model to start from does not fit this run's, if there is one."""
        return next((key for key in ("architecture", *self.describe()) if there[key] != here[key]), None)

    def describe(self) -> dict[str, Any]:
        """What the model's config must know about the data, such as class names."""
        return {}

    def augment(self, batch: Batch, draws: Draws) -> Batch:
        """Vary stage 1's samples, or their conditions."""
        return batch

    def preparation_flops(self) -> dict[str, int]:
        """For `plan`: what building the data's caches costs, by network. It counts with the first stage."""
        return {}

    def teacher(self, device: torch.device, bf16: bool) -> nn.Module | None:
        """A frozen network from clean samples to stage 1's targets, unless those are the samples."""
        return None

    def encoders(self, device: torch.device, bf16: bool) -> list[Encoder]:
        return [settings.build(device, bf16) for settings in self.recipe.posttrain.encoders]

    @abstractmethod
    def preview(self, model: M | None, path: Path) -> None:
        """Write a picture of the model's samples or, with no model, of the data in the same layout."""

    @abstractmethod
    def samples_like(self, model: M, real: D | None, num: int, seed: int, rows: range) -> Iterator[Tensor]:
        """In batches, those `rows` of `num` generated images whose conditions are distributed like `real`'s.

        There is no `real` where only its statistics are at hand, or for `sample` without `--data`.
        """

    @property
    def resolution(self) -> int:
        """The side of the images that are scored, or 0 for other data."""
        return self.recipe.model.resolution if self.of_images else 0

    def images(self, data: Tensor) -> Tensor:
        """The real images in [0, 1] that scores compare with, from samples as the data set stores them."""
        return data / 255 if self.of_images else data

    def metrics(self, model: M | None) -> dict[str, Metric]:
        """What `evaluate.metrics` may name. A metric with no judges does not apply to this model and data."""
        if self.of_images:
            return common_metrics(self.recipe.evaluate)
        return {"fd": Metric([Judge("fd", View(self.recipe.evaluate.encoder, levels=0), "")])}

    def scorer(self, model: M | None) -> "Scorer":
        """What scores `model`, or the models of this run. A subclass may add scores of its own."""
        from priming.core.evaluation.scorer import Scorer

        return Scorer(self, model)

    def published_targets(self) -> list[Judge]:
        """For the Fréchet loss: the published statistics of each branch, or none to have them measured."""
        return []

    @classmethod
    def recipe_for_samples(cls, table: dict[str, Any], folder: Path) -> dict[str, Any] | None:
        """A recipe under which `folder` is read as another model's samples, or `None` if it holds none."""
        return None

    @cached_property
    def device(self) -> torch.device:
        return pick_device(self.recipe.device)
