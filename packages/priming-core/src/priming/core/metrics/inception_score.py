"""The Inception Score (Salimans et al., 2016)."""

import numpy as np
import torch
from torch import Tensor

SPLITS = 10


def inception_score(logits: Tensor) -> float:
    """The mean over ten parts of `exp(mean KL(p(y|x) || p(y)))`. The shuffle is torch-fidelity's."""
    count, splits = len(logits), min(SPLITS, len(logits))
    order, scores = np.random.RandomState(2020).permutation(count), []
    for i in range(splits):
        p = logits[order[i * count // splits : (i + 1) * count // splits]].double().softmax(1)
        scores.append((torch.xlogy(p, p) - torch.xlogy(p, p.mean(0))).sum(1).mean().exp())
    return torch.stack(scores).mean().item()
