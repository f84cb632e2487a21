"""What a task supplies. It gives parts, and never a loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from priming.core.codec import Codec
from priming.core.data.dataset import Condition, Dataset
from priming.core.distributed import pick_device
from priming.core.errors import UserError
from priming.core.features.encoders import Encoder
from priming.core.precision import autocast, wants_bf16
from priming.core.randomness import Draws
from priming.core.recipe import Recipe
from priming.core.snapshot import Snapshot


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
    def load(
        cls, source: str | Path, weights: str | None = None, device: str | torch.device | None = None
    ) -> Self:
        snapshot = Snapshot.load(source, cls.task, weights)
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

    def embed(self, condition: Condition) -> Condition:
        """What the generator takes, from a condition as the data set gives it. Text would be encoded here."""
        return condition

    def noise(self, draws: Draws, purpose: str, *leading: int) -> Tensor:
        """`[rows, *leading, *shape]`."""
        return draws.normal(purpose, *leading, *self.shape).mul_(self.config["recipe"]["noise_std"])

    @torch.no_grad()
    def generate(self, condition: Condition, draws: Draws) -> Tensor:
        """One image in [0, 1] for each row of a condition on the model's device."""
        with autocast(self.device, wants_bf16(self.config["recipe"]["precision"], self.device)):
            output = self.generator(self.noise(draws, "sample"), self.embed(condition))
            return self.codec.decode(output).clamp(0, 1)


R = TypeVar("R", bound=Recipe)
D = TypeVar("D", bound=Dataset)
M = TypeVar("M", bound=Model)


class Task(ABC, Generic[R, D, M]):
    """The parts of a run under one recipe. `priming.core.commands.task_app` gives it the common verbs."""

    recipe_type: ClassVar[type[Recipe]]
    model_type: ClassVar[type[Model]]

    def __init__(self, recipe: R) -> None:
        self.recipe = recipe

    @cached_property
    def dataset(self) -> D:
        return self.open_dataset(held_out=False)

    @abstractmethod
    def open_dataset(self, held_out: bool) -> D:
        """The training data or, if asked for and if there is any, data that never trains."""

    def describe(self) -> dict[str, Any]:
        """What the model's config must know about the data, such as class names."""
        return {}

    def augment(self, data: Tensor, draws: Draws) -> Tensor:
        """Vary stage 1's samples."""
        return data

    def encoders(self) -> list[Encoder]:
        return [settings.build() for settings in self.recipe.posttrain.encoders]

    @abstractmethod
    def preview(self, model: M | None, path: Path) -> None:
        """Write a picture of the model's samples or, with no model, of the data in the same layout."""

    @abstractmethod
    def samples_like(self, model: M, real: D, num: int, seed: int) -> Iterator[Tensor]:
        """Batches of `num` generated images in all, with conditions distributed like those of `real`."""

    @property
    def device(self) -> torch.device:
        return pick_device(self.recipe.device)
