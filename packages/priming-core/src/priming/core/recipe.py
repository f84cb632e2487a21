"""The settings that every task has. A task's recipe adds its own `model`, and may extend `data`."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from priming.core.corruption import FixedNoise, LogitNormal, Masking, Share
from priming.core.features.encoders import EncoderSettings
from priming.core.losses import Energy, Laplacian, OptimalTransport
from priming.core.losses.frechet import FrechetSettings
from priming.core.matching import Scale
from priming.core.plugins import Plugin
from priming.core.settings import Settings
from priming.core.train.ema import constant_decay, ema_decay
from priming.core.train.optimiser import OptimiserSettings

Weights = Literal["ema", "online"]
STAGES = ("pretrain", "posttrain")

FREE_SETTINGS = (
    *("description", "checkpoint_every", "keep_every", "sample_every", "weights", "init", "trackers"),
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


def by_default(**fields: str) -> BeforeValidator:
    return BeforeValidator(lambda value: fields | value if isinstance(value, dict) else value)


AnyCorruption = Annotated[
    FixedNoise | LogitNormal | Masking | Plugin, Field(discriminator="kind"), by_default(kind="noise")
]
AnyObjective = Annotated[
    OptimalTransport | Energy | Laplacian | FrechetSettings | Plugin,
    Field(discriminator="kind"),
    by_default(kind="ot"),
]


class DataSettings(Settings):
    path: Path | None = None
    cache: Path | None = None
    """Where prepared data is kept. By default, in the user's cache folder."""
    packaged: bool = True
    """Whether the task's packaged data stands in when there is no path."""
    workers: NonNegativeInt = 2
    """Threads that load batches ahead of their use. With 0, each is loaded when it is needed."""


class Finetune(Settings):
    """A stage's second phase, which follows its first `start` updates."""

    start: PositiveInt
    optimiser: OptimiserSettings | None = None
    """A new one, with a schedule of its own. By default, the first phase's goes on."""


class StageSettings(Settings):
    steps: NonNegativeInt
    optimiser: OptimiserSettings
    ema: float = Field(default=0.9999, ge=0, lt=1)
    """The decay of the weights' moving average."""
    ema_warmup: bool = True
    """Otherwise the decay is constant, and stage 2 goes on with stage 1's average, as in the paper."""
    micro_batch: PositiveInt | None = None
    """The most samples in one pass. By default, as many as fit. It does not change the result."""
    finetune: Finetune | None = None

    def phases(self) -> list[range]:
        """The updates of each phase that has any."""
        start = min(self.finetune.start, self.steps) if self.finetune else self.steps
        return [phase for phase in (range(start), range(start, self.steps)) if phase]

    def optimiser_at(self, step: int) -> tuple[OptimiserSettings, range]:
        """The optimiser that makes an update, and all the updates that it makes."""
        if not (self.finetune and self.finetune.optimiser):
            return self.optimiser, range(self.steps)
        if step < self.finetune.start:
            return self.optimiser, self.phases()[0]
        return self.finetune.optimiser, self.phases()[-1]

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


class Multistep(Settings):
    """Stage 2 on real samples corrupted to several levels, so that sampling may take several steps."""

    levels: tuple[Share, ...] = Field(min_length=1)
    shares: tuple[PositiveFloat, ...]
    """The samples at each level, as multiples of `active` and of `reference`."""
    pooled: bool = True
    """Match a group's levels as one set. Otherwise each has its own problem and scale, and equal weight."""


class PosttrainFinetune(Finetune):
    shares: tuple[PositiveFloat, ...] | None = None


class PosttrainSettings(StageSettings):
    groups: PositiveInt
    active: PositiveInt
    reference: NonNegativeInt
    """With 0, the active samples are one another's references."""
    real: PositiveInt
    hold: PositiveInt = 1
    """Updates in a row that take the same groups and real samples, which are then encoded only once."""
    encoders: tuple[EncoderSettings, ...] = Field(min_length=1)
    objective: AnyObjective = OptimalTransport()
    scale: Scale = "calibrated"
    multistep: Multistep | None = None
    finetune: PosttrainFinetune | None = None

    @model_validator(mode="after")
    def _levels_fit(self) -> Self:
        levels = self.multistep.levels if self.multistep else ()
        for shares in [
            part.shares for part in (self.multistep, self.finetune) if part and part.shares is not None
        ]:
            if len(shares) != len(levels):
                raise ValueError(f"shares needs a number for each of the {len(levels)} multistep.levels")
        if levels and levels[0] != 1:
            raise ValueError("multistep.levels must start with 1, which is pure noise")
        if levels and isinstance(self.objective, FrechetSettings):
            raise ValueError("multistep cannot be used with the Fréchet loss")
        return self

    @model_validator(mode="after")
    def _every_sample_has_a_reference(self) -> Self:
        if self.reference or self.objective.kind == "frechet":
            return self
        if self.multistep and self.multistep.pooled and len(self.multistep.levels) > 1:
            # A sample would meet its own level too seldom, and the levels would be pushed apart.
            raise ValueError("reference = 0 needs multistep.pooled = false, or else set reference to active")
        if any(min(self.counts(self.active, step)) < 2 for step in (0, max(0, self.steps - 1))):
            raise ValueError("with reference = 0, a group needs at least 2 active samples at each level")
        return self

    def counts(self, samples: int, step: int) -> list[int]:
        """A group's samples at each level in an update, for `samples` = `active` or `reference`."""
        shares = self.multistep.shares if self.multistep else (1,)
        if self.finetune and self.finetune.shares and step >= self.finetune.start:
            shares = self.finetune.shares
        return [max(1, round(share * samples)) if samples else 0 for share in shares]

    def most(self, samples: int) -> int:
        """The largest sum of `counts` in any update."""
        return max(sum(self.counts(samples, step)) for step in (0, max(0, self.steps - 1)))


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
    inception: Annotated[EncoderSettings, by_default(name="inception")] = EncoderSettings(name="inception")


class Recipe(Settings):
    """Everything about a run. `docs/settings.md` describes each field."""

    free_settings: ClassVar[tuple[str, ...]] = FREE_SETTINGS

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
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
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
