"""Losses. They take tensors and return tensors, and know nothing of tasks or files."""

from priming.core.losses.frechet import Frechet
from priming.core.losses.objectives import Energy, Laplacian, Matched, OptimalTransport, PairObjective
from priming.core.losses.solver import Transport, sinkhorn

__all__ = [
    "Energy",
    "Frechet",
    "Laplacian",
    "Matched",
    "OptimalTransport",
    "PairObjective",
    "Transport",
    "sinkhorn",
]
