"""The settings that every task has. A task's recipe adds its own `model`, and may extend `data`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from priming.core.corruption import FixedNoise, LogitNormal, Masking, Share
from priming.core.features.encoders import EncoderSettings
from priming.core.losses import Energy, Laplacian, OptimalTransport
from priming.core.losses.frechet import FrechetSettings
from priming.core.matching import Scale
from priming.core.settings import Settings
from priming.core.train.ema import constant_decay, ema_decay
from priming.core.train.optimiser import OptimiserSettings

Weights = Literal["ema", "online"]
STAGES = ("pretrain", "posttrain")

FREE_SETTINGS = (
    *("description", "checkpoint_every", "keep_every", "sample_every", "weights", "init"),
    *(
        "device",
        "precision",
        "compile",
        "evaluate",
        *(f"data.{name}" for name in ("path", "cache", "packaged", "workers")),
    ),
    *(f"{stage}.{name}" for stage in STAGES for name in ("steps", "micro_batch")),
)
"""What may change when a run resumes. The data and the starting weights are known by their content."""


def _by_default(**fields: str) -> BeforeValidator:
    return BeforeValidator(lambda value: fields | value if isinstance(value, dict) else value)


AnyCorruption = Annotated[
    FixedNoise | LogitNormal | Masking, Field(discriminator="kind"), _by_default(kind="noise")
]
AnyObjective = Annotated[
    OptimalTransport | Energy | Laplacian | FrechetSettings,
    Field(discriminator="kind"),
    _by_default(kind="ot"),
]


class DataSettings(Settings):
    path: Path | None = None
    cache: Path | None = None
    """Where prepared data is kept. By default, in the user's cache folder."""
    packaged: bool = True
    """Whether the task's packaged data stands in when there is no path."""
    workers: NonNegativeInt = 2
    """Threads that load batches ahead of their use. With 0, each is loaded when it is needed."""


class StageSettings(Settings):
    steps: NonNegativeInt
    optimiser: OptimiserSettings
    ema: float = Field(default=0.9999, ge=0, lt=1)
    """The decay of the weights' moving average."""
    ema_warmup: bool = True
    """Otherwise the decay is constant, and stage 2 goes on with stage 1's average, as in the paper."""
    micro_batch: PositiveInt | None = None
    """The most samples in one pass. By default, as many as fit. It does not change the result."""

    def ema_decay(self, step: int) -> float:
        return ema_decay(self.ema, step) if self.ema_warmup else constant_decay(self.ema, self.steps)


class PerceptualSettings(Settings):
    encoders: tuple[EncoderSettings, ...] = ()
    crop: int = Field(default=224, ge=2)
    max_level: Share = 1
    """A sample with more noise than this has no perceptual terms."""


class PretrainSettings(StageSettings):
    batch: PositiveInt
    corruption: AnyCorruption = FixedNoise()
    pair_noise: bool = False
    """Assign noise to the batch's samples by exact transport, within each group."""
    adaptive: bool = False
    perceptual: PerceptualSettings = PerceptualSettings()


class PosttrainSettings(StageSettings):
    groups: PositiveInt
    active: PositiveInt
    reference: PositiveInt
    real: PositiveInt
    encoders: tuple[EncoderSettings, ...] = Field(min_length=1)
    objective: AnyObjective = OptimalTransport()
    scale: Scale = "calibrated"


class EvaluateSettings(Settings):
    encoder: EncoderSettings
    num: int = Field(default=10_000, ge=4)
    metrics: tuple[str, ...] = Field(default=("fd",), min_length=1)
    seeds: PositiveInt = 1
    every: PositiveInt | None = None
    """Updates of stage 2 between scores."""
    reference: Literal["auto", "data", "published"] = "auto"
    stats: Path | None = None
    """A file of real statistics, or a folder of them. They take the place of `reference`."""
    inception: Annotated[EncoderSettings, _by_default(name="inception")] = EncoderSettings(name="inception")


class Recipe(Settings):
    """Everything about a run. `docs/settings.md` describes each field."""

    description: str = ""
    seed: NonNegativeInt = Field(default=0, lt=2**63)
    init: Path | None = None
    """A model to start from."""
    weights: Weights = "ema"
    """Which weights are sampled and scored."""
    noise_std: PositiveFloat = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    compile: bool | None = None
    checkpoint_every: PositiveInt = 1000
    keep_every: PositiveInt | None = None
    sample_every: PositiveInt = 1000
    model: Any
    data: DataSettings = DataSettings()
    pretrain: PretrainSettings
    posttrain: PosttrainSettings
    evaluate: EvaluateSettings

    @model_validator(mode="after")
    def _scores_are_held_out(self) -> Self:
        label = self.evaluate.encoder.label
        if label in [encoder.label for stage in STAGES for encoder in self.encoders(stage)]:
            raise ValueError(f"training uses {label}, so evaluate.encoder.name must name another encoder")
        return self

    def stage(self, name: str) -> StageSettings:
        return self.pretrain if name == "pretrain" else self.posttrain

    def encoders(self, stage: str) -> tuple[EncoderSettings, ...]:
        return self.pretrain.perceptual.encoders if stage == "pretrain" else self.posttrain.encoders

    def to_table(self) -> dict[str, Any]:
        """Plain values, as TOML and JSON can hold them."""
        return self.model_dump(mode="json", exclude_none=True)

    def stages(self, last: str) -> list[str]:
        """Those up to `last` that have any updates."""
        return [name for name in STAGES[: STAGES.index(last) + 1] if self.stage(name).steps]
