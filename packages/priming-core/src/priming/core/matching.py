"""Distribution matching from images to a loss, for the trainer and for a loop of your own."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from priming.core.distributed import total, world_size
from priming.core.errors import UserError
from priming.core.features.encoders import Encoder, Features
from priming.core.features.scales import Calibration, pair_rms
from priming.core.losses import Frechet, Matched, OptimalTransport, PairObjective
from priming.core.metrics.moments import Moments

Network = str | Callable[[Tensor], Any]
Scale = Literal["calibrated", "pair-rms"]


class DistributionMatching(nn.Module):
    """The loss of stage 2.

        matching = DistributionMatching("resnet18.a1_in1k").to(device)
        for real in loader:
            active, reference = generator(torch.randn(128, 3, 32, 32, device=device)).chunk(2)
            matching(active, reference, real.to(device)).backward()

    Args:
        encoders: one or several, each an `Encoder` or anything that `Encoder` takes as its network.
        objective: by default the paper's optimal transport.
        scale: `"calibrated"` is measured on the first 2,000 real images that the loss sees, and then fixed.
            `"pair-rms"` is measured on each update. The Fréchet loss needs neither.

    Calibration and running moments are in `state_dict()`. Under `torch.distributed`, pair-RMS scales and
    Fréchet moments span all processes, so every process must make each call.
    """

    def __init__(
        self,
        encoders: Network | Sequence[Network],
        objective: PairObjective | Frechet | None = None,
        scale: Scale = "calibrated",
    ) -> None:
        super().__init__()
        if scale not in ("calibrated", "pair-rms"):
            raise UserError(f'scale must be "calibrated" or "pair-rms", not {scale!r}.')
        networks: Any = encoders if isinstance(encoders, list | tuple) else [encoders]
        self.encoders = nn.ModuleList(x if isinstance(x, Encoder) else Encoder(x) for x in networks)
        self.objective, self.scale = objective or OptimalTransport(), scale
        self.calibration = Calibration()
        self.frechets: dict[str, Frechet] = {}
        self.stats: dict[str, Tensor] = {}
        """Diagnostics of the last call, such as the solver's `marginal_error`."""

    def forward(self, active: Tensor, reference: Tensor | None, real: Tensor) -> Tensor:
        """The loss for images in about [0, 1]: `[groups, samples, 3, h, w]`, or `[samples, 3, h, w]`.

        `active` carries gradients. `reference` comes from the same generator and *independent* noise. With
        `None`, which costs less, the active samples are one another's references; the Fréchet loss has none.
        The three sets may differ in their number of samples.
        """
        with torch.no_grad():
            targets = self._encode_groups(real, "real")
        features = self._encode_groups(active, "active")
        if isinstance(self.objective, Frechet):
            loss, self.stats = self.compare_moments(features, targets)
            return loss
        with torch.no_grad():
            others = None if reference is None else self._encode_groups(reference, "reference")
        if self.scale == "calibrated":
            self.calibration.observe({name: x.flatten(0, 1) for name, x in targets.items()})
        loss, self.stats = self.compare(features, others, targets, self.scales(others or features, targets))
        return loss

    def encode(self, images: Tensor, latents: Tensor | None = None) -> Features:
        """All branches `[n, positions, dim]` of `[n, 3, h, w]`. Each name starts with its encoder's index.

        `latents` are what the images were decoded from, for the encoders that read those.
        """
        return {
            f"{index}/{name}": branch
            for index, encoder in enumerate(self.encoders)
            for name, branch in encoder(latents if encoder.latent and latents is not None else images).items()
        }

    def scales(self, reference: Features, real: Features) -> Mapping[str, float | Tensor]:
        """What each branch is divided by. Pair-RMS also stands in where nothing could be calibrated."""
        if self.scale == "pair-rms":
            return pair_rms(reference, real, total)
        known = self.calibration.scales()
        unknown = {name: x for name, x in reference.items() if name not in known}
        return {**known, **pair_rms(unknown, real)} if unknown else known

    def compare(
        self,
        active: Features,
        reference: Features | None,
        real: Features,
        scales: Mapping[str, float | Tensor],
    ) -> Matched:
        """The loss for features `[groups, samples, positions, dim]`, all solved as one batch of problems."""
        assert isinstance(self.objective, PairObjective)
        to_real: list[Tensor] = []
        to_reference: list[Tensor] = []
        weights = []
        for name, weight in self._weights(active).items():
            for distances, other in ((to_real, real), (to_reference, reference)):
                targets = other[name].transpose(1, 2) if other else None
                squared = self.objective.distances(active[name].transpose(1, 2), targets, scales[name])
                distances.append(squared.flatten(0, 1))
            weights.append(squared.new_full((len(to_real[-1]),), weight / len(to_real[-1])))
        return self.objective.combine(torch.cat(to_real), torch.cat(to_reference), torch.cat(weights))

    def compare_moments(self, active: Features, real: Features | None = None) -> Matched:
        """The Fréchet loss. Groups and positions are pooled."""
        weights = self._weights(active)
        terms = {
            name: self.frechet(name)(x.flatten(0, -2), real and real[name]) for name, x in active.items()
        }
        loss = torch.stack([weights[name] * term.loss for name, term in terms.items()]).sum()
        distance = torch.stack([weights[name] * term.stats["frechet"] for name, term in terms.items()]).sum()
        return Matched(loss, {"frechet": distance})

    def frechet(self, branch: str) -> Frechet:
        """A branch's own copy of the Fréchet objective, with its running moments."""
        assert isinstance(self.objective, Frechet)
        if branch not in self.frechets:
            self.frechets[branch] = copy.deepcopy(self.objective)
            self.frechets[branch].measure = _global_moments if world_size() > 1 else Moments.of
        return self.frechets[branch].train(self.training)

    def get_extra_state(self) -> dict[str, Any]:
        moments = {name: frechet.get_extra_state() for name, frechet in self.frechets.items()}
        return {"calibration": self.calibration.state(), "moments": moments}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.calibration, self.frechets = Calibration(**state["calibration"]), {}
        for name, moments in state["moments"].items():
            self.frechet(name).set_extra_state(moments)

    def _weights(self, features: Features) -> dict[str, float]:
        owners = {name: int(name.partition("/")[0]) for name in features}
        sizes = Counter(owners.values())
        encoders: Any = self.encoders
        return {name: encoders[owner].weight / sizes[owner] for name, owner in owners.items()}

    def _encode_groups(self, images: Tensor, role: str) -> Features:
        if images.ndim not in (4, 5) or not images.is_floating_point() or not images.numel():
            raise UserError(
                f"{role} must be float images in about [0, 1], shaped [samples, channels, height, width] or "
                f"[groups, samples, channels, height, width], not {images.dtype} {list(images.shape)}."
            )
        features = self.encode(images.flatten(0, -4))
        return {name: x.unflatten(0, (-1, images.shape[-4])) for name, x in features.items()}


def _global_moments(features: Tensor) -> Moments:
    count, mean, second = Moments.of(features)
    everyone = int(total(mean.new_full((), count)))
    return Moments(everyone, total(mean * (count / everyone)), total(second * (count / everyone)))
