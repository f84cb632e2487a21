"""Unregularised transport, by POT's network simplex on the CPU."""

import numpy as np
import torch
from torch import Tensor


def exact_plan(cost: Tensor) -> Tensor:
    """The cheapest plans `[..., n, m]` with uniform marginals. A non-finite cost gives a plan of NaN."""
    if cost.is_meta:
        return cost.detach()
    import ot  # Importing POT takes seconds, and most runs never come here.

    problems = cost.detach().reshape(-1, *cost.shape[-2:]).cpu().double().numpy()
    plans = np.full_like(problems, np.nan)
    for plan, problem in zip(plans, problems, strict=True):
        if np.isfinite(problem).all():
            plan[:] = ot.emd([], [], problem / (problem.max() or 1), numItermax=10**8)
    return torch.from_numpy(plans).to(cost).view_as(cost)
