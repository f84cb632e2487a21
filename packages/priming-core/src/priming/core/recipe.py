"""The settings that every task has. A task's recipe adds its own `model`, and may extend `data`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from priming.core.corruption import FixedNoise, LogitNormal, Masking
from priming.core.features.encoders import EncoderSettings
from priming.core.losses import Energy, Laplacian, OptimalTransport
from priming.core.losses.frechet import FrechetSettings
from priming.core.matching import Scale
from priming.core.settings import Settings
from priming.core.train.optimiser import OptimiserSettings

Weights = Literal["ema", "online"]
STAGES = ("pretrain", "posttrain")

FREE_SETTINGS = (
    *("description", "checkpoint_every", "keep_every", "sample_every", "weights", "init"),
    *("device", "precision", "compile", "evaluate", "data.path", "data.cache", "data.workers"),
    *(f"{stage}.{name}" for stage in STAGES for name in ("steps", "micro_batch")),
)
"""What may change when a run resumes. The data and the starting weights are known by their content."""


def _kind_by_default(kind: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {"kind": kind, **value} if isinstance(value, dict) else value)


AnyCorruption = Annotated[
    FixedNoise | LogitNormal | Masking, Field(discriminator="kind"), _kind_by_default("noise")
]
AnyObjective = Annotated[
    OptimalTransport | Energy | Laplacian | FrechetSettings,
    Field(discriminator="kind"),
    _kind_by_default("ot"),
]


class DataSettings(Settings):
    path: Path | None = None
    cache: Path | None = None
    """Where prepared data is kept. By default, in the user's cache folder."""
    workers: NonNegativeInt = 2
    """Threads that load batches ahead of their use. With 0, each is loaded when it is needed."""


class StageSettings(Settings):
    steps: NonNegativeInt
    optimiser: OptimiserSettings
    ema: float = Field(default=0.9999, ge=0, lt=1)
    """The decay that the weights' moving average warms up to."""
    micro_batch: PositiveInt | None = None
    """The most samples in one pass. By default, as many as fit. It does not change the result."""


class PretrainSettings(StageSettings):
    batch: PositiveInt
    corruption: AnyCorruption = FixedNoise()
    pair_noise: bool = False
    """Assign noise to the batch's samples by exact transport, within each group."""
    adaptive: bool = False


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
        if label in [encoder.label for encoder in self.posttrain.encoders]:
            raise ValueError(f"training uses {label}, so evaluate.encoder.name must name another encoder")
        return self

    def stage(self, name: str) -> StageSettings:
        return self.pretrain if name == "pretrain" else self.posttrain

    def to_table(self) -> dict[str, Any]:
        """Plain values, as TOML and JSON can hold them."""
        return self.model_dump(mode="json", exclude_none=True)
