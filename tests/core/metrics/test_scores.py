import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm
from scipy.spatial.distance import cdist

from priming.core.evaluation import summaries
from priming.core.evaluation.judges import View
from priming.core.evaluation.scorer import distance
from priming.core.features.encoders import Encoder, EncoderSettings
from priming.core.metrics import coverage
from priming.core.metrics.alignment import principal_directions, responses

VIEW = View(EncoderSettings(name="pixels"), levels=0)


def summary(features):
    return summaries.summarise({VIEW: Encoder("pixels")}, {VIEW}, features.split(37), len(features), "")[VIEW]


def compare(generated, real):
    ours, theirs = summary(generated), summary(real)
    precision, recall = coverage.precision_recall(ours.features, theirs.features)
    return {"fd": distance(ours, theirs), "precision": precision, "recall": recall}


def test_against_scipy(device, monkeypatch):
    monkeypatch.setattr(coverage, "ROWS", 64)
    ours, theirs = torch.randn(300, 6) @ torch.randn(6, 6) + 0.5, 2 * torch.randn(200, 6)
    scores = compare(ours.to(device), theirs.to(device))
    a, b = ours.double().numpy(), theirs.double().numpy()
    first, second = np.cov(a.T), np.cov(b.T)
    fd = np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(first + second - 2 * sqrtm(first @ second).real)

    def covered(points, centres):
        return (cdist(points, centres) <= np.sort(cdist(centres, centres))[:, 3]).any(1).mean()

    assert scores == pytest.approx({"fd": fd, "precision": covered(a, b), "recall": covered(b, a)})


def test_fewer_samples_than_features():
    features = torch.randn(50, 400)
    assert compare(features, features) == pytest.approx({"fd": 0, "precision": 1, "recall": 1}, abs=1e-6)
    assert compare(features + 1, features)["fd"] == pytest.approx(400)


def test_only_so_many_features_are_kept(monkeypatch):
    monkeypatch.setattr(summaries, "MAX_KEPT", 20)
    features = torch.arange(500.0)[:, None]
    found = summary(features)
    assert found.mean == features.mean() and len(found.features.unique()) == 20 and found.features.max() > 400


def test_principal_directions_span_what_the_svd_does():
    vectors = torch.randn(20, 50) * torch.logspace(0, -2, 50)
    basis, truth = principal_directions(vectors, 5), torch.linalg.svd(vectors).Vh[:5]
    torch.testing.assert_close(basis.T @ basis, truth.T @ truth, atol=1e-4, rtol=0)
    assert len(principal_directions(vectors[:1].expand(9, -1), 5)) == 1


def test_alignment_agrees_with_the_explicit_jacobian():
    jacobians = torch.randn(4, 30, 200) * torch.logspace(0, -1, 30)[:, None]
    weights, basis = torch.randn(200, requires_grad=True), torch.eye(30)[:3]
    generator = torch.Generator().manual_seed(0)
    inside, anywhere = sum(
        responses(jacobians @ weights, [weights], basis, generator) for _ in range(200)
    ).tolist()
    truth = 30 / 3 * (basis @ jacobians).square().sum() / jacobians.square().sum()
    assert truth > 3 and inside / anywhere == pytest.approx(truth.item(), rel=0.05)
