"""Precision and recall by nearest neighbours (Kynkäänniemi et al., 2019)."""

import torch
from torch import Tensor

from priming.core.losses.distances import squared_distances

NEIGHBOURS = 3
ROWS = 1024
"""Distances are taken for this many points at a time, so memory grows with the sets and not their product."""


def precision_recall(generated: Tensor, real: Tensor) -> tuple[float, float]:
    """The share of generated features `[n, dim]` near real ones, and of real ones near generated ones."""
    return _covered(generated, real), _covered(real, generated)


def _covered(points: Tensor, centres: Tensor) -> float:
    """The share of points inside the ball from some centre to its third nearest other centre."""
    radii = torch.cat(
        [squared_distances(rows, centres).kthvalue(NEIGHBOURS + 1).values for rows in centres.split(ROWS)]
    )
    inside = [(squared_distances(rows, centres) <= radii).any(1) for rows in points.split(ROWS)]
    return int(torch.cat(inside).sum()) / len(points)
