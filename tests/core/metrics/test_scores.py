import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm
from scipy.spatial.distance import cdist

from priming.core.evaluation import compare
from priming.core.metrics import coverage


def test_against_scipy(device, monkeypatch):
    monkeypatch.setattr(coverage, "ROWS", 64)
    ours, theirs = torch.randn(300, 6) @ torch.randn(6, 6) + 0.5, 2 * torch.randn(200, 6)
    scores = compare(ours.to(device), theirs.to(device))
    a, b = ours.double().numpy(), theirs.double().numpy()
    first, second = np.cov(a.T), np.cov(b.T)
    distance = np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(
        first + second - 2 * sqrtm(first @ second).real
    )

    def covered(points, centres):
        return (cdist(points, centres) <= np.sort(cdist(centres, centres))[:, 3]).any(1).mean()

    assert scores == pytest.approx({"fd": distance, "precision": covered(a, b), "recall": covered(b, a)})


def test_fewer_samples_than_features():
    features = torch.randn(50, 400)
    assert compare(features, features) == pytest.approx({"fd": 0, "precision": 1, "recall": 1}, abs=1e-6)
    assert compare(features + 1, features)["fd"] == pytest.approx(400)
