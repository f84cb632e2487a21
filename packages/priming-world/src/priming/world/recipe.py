"""The settings of a world model's run. `docs/world.md` describes those that core does not have."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from priming.core.features.encoders import EncoderSettings
from priming.core.recipe import DataSettings, EvaluateSettings, Recipe, by_default
from priming.world.conventions import Kind
from priming.world.unet import Architecture

Baseline = Literal["last_frame", "shuffled_actions", "stage1", "flow"]


class WorldData(DataSettings):
    actions: Kind = "normalised"
    camera: str | None = None
    held_out: float = Field(default=0.025, gt=0, lt=1)
    """The share of the episodes that never trains, if the data has no validation split."""
    episodes: int = Field(default=1000, ge=2)
    frames: PositiveInt = 20_000
    """With `episodes`, the size of the packaged scene, or of the data that `plan` assumes without a path."""


class WorldEvaluate(EvaluateSettings):
    episodes: PositiveInt | None = None
    chunk: PositiveInt = 8
    baselines: tuple[Baseline, ...] = ("last_frame", "flow")
    flow_steps: PositiveInt = 32
    lpips: Annotated[EncoderSettings, by_default(name="lpips-alex")] = EncoderSettings(name="lpips-alex")


class WorldRecipe(Recipe):
    model: Architecture
    data: WorldData = WorldData()
    evaluate: WorldEvaluate

    @model_validator(mode="after")
    def _a_history_has_one_future(self) -> Self:
        if self.posttrain.real != 1 or self.pretrain.pair_noise:
            raise ValueError(
                "a history has one real next frame: posttrain.real must be 1, with no pair_noise"
            )
        return self
