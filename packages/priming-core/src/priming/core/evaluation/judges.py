"""The feature spaces in which samples are scored, and the metrics that are made of them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from priming.core.downloads import Download
from priming.core.errors import UserError
from priming.core.features.encoders import EncoderSettings
from priming.core.features.networks import Inception
from priming.core.recipe import EvaluateSettings

Scores = dict[str, float]


class View(NamedTuple):
    """An encoder, and how images reach it: as 8-bit values divided by `levels`, or unrounded if that is 0."""

    encoder: EncoderSettings
    levels: int = 255
    bf16: bool = False

    def describe(self) -> dict[str, Any]:
        """What two sets of features must share to be comparable."""
        settings = self.encoder.model_dump(
            mode="json", exclude={"name", "pretrained", "weight", "fp32", "latent"}
        )
        return {"name": self.encoder.label, **settings, "levels": self.levels}


class Judge(NamedTuple):
    """Gives a Fréchet distance, which results call `name`.

    Attributes:
        prefix: if there is one, precision and recall are given too, and their names start with it.
        classifies: the Inception Score is given too, as `prefix + "score"`.
        published: the real statistics, and optionally real features, if they are not to be measured.
    """

    name: str
    view: View
    prefix: str | None = None
    classifies: bool = False
    published: tuple[Download, ...] = ()

    @property
    def encoder(self) -> EncoderSettings:
        return self.view.encoder


class Metric(NamedTuple):
    """`combine` makes further scores from those of the judges. With no judges, `absent` says why."""

    judges: list[Judge]
    combine: Callable[[Scores], Scores] = lambda scores: {}
    absent: str = ""


def common_metrics(settings: EvaluateSettings) -> dict[str, Metric]:
    network = settings.inception
    if network.name != "inception":
        raise UserError(
            "evaluate.inception.name must be inception. For other networks, use evaluate.encoder."
        )
    if isinstance(network.pretrained, Path) and "fid" in settings.metrics:
        network.fetch()
        standard = Inception.is_published(network.pretrained)
    else:
        standard = network.pretrained is True
    standard &= network.model_copy(update={"pretrained": True}) == EncoderSettings(name="inception")
    # TensorFlow's graph takes (x - 128) / 128. Other weights give a score that must not pass for FID.
    name, prefix = ("fid", "inception_") if standard else ("stand_in_fd", "stand_in_")
    return {
        "fd": Metric([Judge("fd", View(settings.encoder), "")]),
        "fid": Metric([Judge(name, View(network, 256), prefix, classifies=True)]),
    }
