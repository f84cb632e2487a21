"""The settings that text-to-image adds to the common ones."""

from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from priming.core.recipe import DataSettings, EvaluateSettings, PretrainSettings, Recipe
from priming.core.settings import CLIP, Settings
from priming.t2i.generator import Architecture


class Source(Settings):
    folder: str
    """Within `data.path`."""
    weight: PositiveFloat = 1


class TextData(DataSettings):
    mixture: tuple[Source, ...] = ()
    draws: PositiveInt | None = None
    """The size of the mixture. By default, that of its sources together."""
    pretraining: str | None = None
    """The folder within `data.path` that stage 1 reads until `pretrain.finetune` starts."""
    merge_captions: bool = True
    """Whether the images that share a caption form one group in stage 2."""
    text_cache: NonNegativeFloat = 64
    """In GB. Text embeddings are stored if they would fit in this even at full length."""


class TextPretrain(PretrainSettings):
    caption_drop: float = Field(default=0, ge=0, le=1)


class TextEvaluate(EvaluateSettings):
    steps: PositiveInt | None = None
    clip: str = CLIP
    """The open_clip model of the CLIP score."""


class TextRecipe(Recipe):
    free_settings = (*Recipe.free_settings, "data.text_cache")

    noise_std: PositiveFloat = 2
    model: Architecture
    data: TextData = TextData()
    pretrain: TextPretrain
    evaluate: TextEvaluate

    @model_validator(mode="after")
    def _pretraining_ends(self) -> Self:
        if self.data.pretraining and not self.pretrain.finetune:
            raise ValueError("data.pretraining is read until pretrain.finetune.start, so set that too")
        return self
