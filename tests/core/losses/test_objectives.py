import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from priming.core.losses import Energy, Laplacian, OptimalTransport, distances
from priming.core.losses.reconstruction import reconstruction_loss
from support import golden, relative_error

OBJECTIVES = {"ot": OptimalTransport(), "energy": Energy(), "laplacian": Laplacian()}
each_objective = pytest.mark.parametrize("objective", OBJECTIVES.values(), ids=OBJECTIVES)


def loss_and_gradient(objective, active, reference, real):
    active = active.clone().requires_grad_()
    loss = objective(active, reference, real).loss
    return loss, torch.autograd.grad(loss, active)[0]


@pytest.mark.parametrize("size", ["small", "full"])
@pytest.mark.parametrize(
    ("kind", "key", "tolerance"),
    [("ot", "ot_converged", 2e-3), ("energy", "energy", 2e-5), ("laplacian", "laplacian", 2e-5)],
)
def test_golden(device, size, kind, key, tolerance):
    vectors, config = golden(f"imagenet/matching_{size}")
    total = 0
    for branch, scale in config["scales"].items():
        sets = [vectors[f"{role}.{branch}"].to(device) / scale for role in ("generated", "reference", "real")]
        loss, gradient = loss_and_gradient(OBJECTIVES[kind], *sets)
        weight = config["multiplier"] * config["weights"][branch]
        total += weight * loss
        assert relative_error(weight * gradient / scale, vectors[f"{key}.grad.{branch}"]) < tolerance
    assert relative_error(total, vectors[f"{key}.loss"]) < tolerance


def test_epsilon_zero_is_exact_transport(device):
    active, reference, real = (torch.randn(n, 3, dtype=torch.float64) for n in (6, 7, 9))
    expected = [ot.emd2([], [], ot.dist(active.numpy(), x.numpy())) / 2 for x in (real, reference)]
    loss = OptimalTransport(epsilon=0)(active.to(device), reference.to(device), real.to(device)).loss
    assert loss.item() == pytest.approx(expected[0] - expected[1])


def test_one_real_sample_gives_the_mean_cost():
    active, reference, real = torch.randn(2, 5, 3), torch.randn(2, 5, 3), torch.randn(2, 1, 3)
    stats = OptimalTransport()(active, reference, real).stats
    torch.testing.assert_close(stats["attraction"], (active - real).square().sum(-1).mean() / 2)


@pytest.mark.parametrize(
    ("objective", "kernel"), [(Energy(), lambda d: d), (Laplacian(), lambda d: -(-d).exp())]
)
def test_mmd_against_its_formula_with_coinciding_points(objective, kernel):
    active, reference, real = torch.randn(3, 6, 4)
    reference[0], real[1] = active[2], active[1]
    x = active.clone().requires_grad_()
    pairs = [[a - b for a in x for b in other if not torch.equal(a, b)] for other in (real, reference)]
    expected = sum(
        s * kernel(torch.stack(p).norm(dim=1)).sum() / 36 for s, p in zip((1, -1), pairs, strict=True)
    )
    loss, gradient = loss_and_gradient(objective, active, reference, real)
    torch.testing.assert_close(loss.float(), expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, x)[0])


@each_objective
def test_a_collapsed_batch_has_no_loss_and_no_gradient(objective):
    loss, gradient = loss_and_gradient(objective, *torch.full((3, 8, 5), 7.0))
    assert loss == 0 and not gradient.any()


@each_objective
def test_offset_and_autocast_cost_no_accuracy(device, objective):
    sets = (torch.randn(3, 2, 16, 64) * 0.1 * 256).round().to(device) / 256  # Exact after the shift.
    loss, gradient = loss_and_gradient(objective, *sets.double())
    with torch.autocast(device.type, torch.bfloat16):
        shifted_loss, shifted_gradient = loss_and_gradient(objective, *(sets + 10_000))
    assert abs(shifted_loss - loss) < 1e-5 and relative_error(shifted_gradient, gradient) < 1e-3


@each_objective
def test_descent_moves_samples_onto_the_real_distribution(objective):
    shift, spread = torch.zeros(2, requires_grad=True), torch.full((2,), 0.1, requires_grad=True)
    optimiser = torch.optim.Adam([shift, spread], 0.03)
    for _ in range(100):
        active, reference = shift + spread * torch.randn(2, 64, 2)
        objective(active, reference, 1 + 0.5 * torch.randn(64, 2)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    assert (shift - 1).abs().max() < 0.2 and (spread - 0.5).abs().max() < 0.2


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 40))
def test_sliced_distances_equal_direct_ones(n, m, dim):
    a, b = torch.randn(2, n, dim, dtype=torch.float64, requires_grad=True), torch.randn(2, m, dim).double()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distances, "SLICE_VALUES", 100)
        got, want = distances.squared_distances(a, b), (a[:, :, None] - b[:, None]).square().sum(-1)
        weights = torch.randn_like(want)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(x, a, weights) for x in (got, want)))


def test_reconstruction_golden():
    vectors, _ = golden("imagenet/reconstruction")
    prediction = vectors["prediction"].requires_grad_()
    loss, stats = reconstruction_loss(prediction, vectors["target"], torch.ones(4), adaptive=True)
    assert relative_error(loss, vectors["pixel.loss"]) < 2e-5
    assert relative_error(stats["mse"], vectors["pixel.mean_mse"]) < 2e-5
    assert relative_error(torch.autograd.grad(loss, prediction)[0], vectors["pixel.grad"]) < 2e-5


def test_repeating_every_column_leaves_transport_as_it_is():
    """A GPU relies on this to solve both terms as one batch."""
    squared = torch.rand(3, 8, 6, requires_grad=True)
    values = [OptimalTransport().discrepancy(x)[0].sum() for x in (squared, squared.tile(2))]
    torch.testing.assert_close(
        *(torch.autograd.grad(value, squared)[0] for value in values), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("epsilon", [0, 0.05, 0.5])
@pytest.mark.parametrize("n", [2, 3, 9])
def test_samples_as_their_own_references_are_transported_to_one_another(device, n, epsilon):
    active, real = torch.randn(2, n, 40, dtype=torch.float64) / 9
    cost, even = ot.dist(active, active) / 2, torch.full((n,), 1 / n, dtype=torch.float64)
    barred = cost + 1000 * torch.eye(n)
    plan = (
        ot.sinkhorn(even, even, barred, epsilon, numItermax=10**5) if epsilon else ot.emd(even, even, barred)
    )
    stats = OptimalTransport(epsilon=epsilon)(active.to(device), None, real.to(device)).stats
    assert stats["repulsion"].item() == pytest.approx((plan * cost).sum().item(), rel=1e-4)
    assert not stats["unconverged"]


@given(st.integers(2, 24), st.sampled_from([1, 2, 50]), st.sampled_from([0, 1e-3, 1, 30]))
def test_transport_to_one_another_converges(n, dim, spread):
    active, real = spread * torch.randn(2, 8, n, dim) / dim**0.5
    loss, stats = OptimalTransport()(active.requires_grad_(), None, real)
    assert not stats["unconverged"] and torch.autograd.grad(loss, active)[0].isfinite().all()


def test_mmd_without_references_is_the_unbiased_estimate():
    active, real = torch.randn(2, 7, 3, dtype=torch.float64)
    x = active.clone().requires_grad_()
    expected = torch.cdist(x, real).mean() - torch.pdist(x).mean() / 2
    gradient = loss_and_gradient(Energy(), active, None, real)[1]
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, x)[0])
