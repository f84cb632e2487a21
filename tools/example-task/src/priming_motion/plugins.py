"""An encoder, a corruption and an objective that any recipe can name once this package is installed."""

from torch import nn

from priming.core.corruption import Corrupted, Corruption
from priming.core.losses import PairObjective


class Velocities(nn.Module):
    def forward(self, sequences):
        return sequences.diff(dim=1) * sequences.shape[1]


class Gaps(Corruption):
    """About a `share` of the time steps become noise."""

    share: float = 0.8

    def __call__(self, clean, noise, draws):
        hidden = draws.uniform("gaps", clean.shape[1], 1) < self.share
        return Corrupted.evenly(noise.where(hidden, clean), self.share)


class Gaussian(PairObjective):
    """MMD with a Gaussian kernel."""

    width: float = 0.5

    def discrepancy(self, squared):
        return -(-squared / (2 * self.width**2)).exp().mean((-2, -1)), {}
