import numpy as np
import ot
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from priming.core.losses import sinkhorn


def costs(n, m, dim=8, count=()):
    return torch.cdist(torch.randn(*count, n, dim), torch.randn(*count, m, dim)) ** 2 / (4 * dim)


def pot_plan(cost, epsilon):
    n, m = cost.shape
    a, b = np.full(n, 1 / n), np.full(m, 1 / m)
    plan = ot.sinkhorn(a, b, cost.double().numpy(), epsilon, "sinkhorn_log", 200_000, 1e-10)
    return torch.from_numpy(plan)


@pytest.mark.parametrize(
    ("n", "m", "epsilon"), [(64, 128, 0.01), (16, 16, 0.05), (9, 5, 0.01), (7, 12, 0.001), (30, 7, 1.0)]
)
def test_matches_pot(device, n, m, epsilon):
    cost = costs(n, m)
    solved = sinkhorn(cost.to(device), epsilon)
    assert solved.converged and solved.marginal_error <= 1e-6
    assert (solved.plan.cpu() - pot_plan(cost, epsilon)).abs().sum() < 1e-4


def test_small_epsilon_finds_the_best_assignment(device):
    cost = costs(40, 40)
    plan = sinkhorn(cost.to(device), 1e-6).plan.cpu()
    assert plan.argmax(1).tolist() == linear_sum_assignment(cost)[1].tolist()


def test_costs_near_one_do_not_underflow():
    cost = 1 + 0.03 * costs(64, 64)
    plan = sinkhorn(cost, 0.001).plan
    assert (plan - pot_plan(cost, 0.001)).abs().sum() < 1e-3
    assert 1 < (plan * cost).sum() < 1.05


def points(kind, count, dim, rng):
    x = rng.normal(size=(count, dim))
    return {
        "cloud": x,
        "duplicates": x[rng.integers(0, max(1, count // 3), count)],
        "collapsed": 0 * x + x[0],
        "clusters": 0.05 * x + rng.integers(0, 3, (count, 1)),
        "outlier": x * np.where(np.arange(count) == 0, 100, 1)[:, None],
    }[kind]


KINDS = st.sampled_from(["cloud", "duplicates", "collapsed", "clusters", "outlier"])
SIZES = st.sampled_from([1, 2, 3, 7, 16, 33, 64])


@settings(max_examples=200)
@given(KINDS, KINDS, SIZES, SIZES, st.sampled_from([1, 2, 32]), st.floats(-6, 6), st.integers(0, 999))
def test_any_scale_and_shape(first, second, n, m, dim, exponent, seed):
    """Uniform marginals and the form `exp(f_i + g_j - cost_ij / epsilon)` single out the optimum."""
    rng = np.random.default_rng(seed)
    cost = torch.from_numpy(ot.dist(points(first, n, dim, rng), points(second, m, dim, rng)) * 10**exponent)
    cost, epsilon = cost.float(), 0.01
    solved = sinkhorn(cost, epsilon)
    plan, cost = solved.plan.double(), cost.double()
    assert solved.converged
    assert (plan.sum(1) - 1 / n).abs().max() < 1.1e-6 and (plan.sum(0) - 1 / m).abs().max() < 1.1e-6

    i, j = (plan > 1e-12).nonzero().T
    design = torch.cat([torch.eye(n)[i], torch.eye(m)[j]], 1).double()
    potentials = plan[i, j].log() + cost[i, j] / epsilon
    fitted = design @ torch.linalg.lstsq(design, potentials[:, None], driver="gelsd").solution
    assert (fitted[:, 0] - potentials).abs().max() < 1e-3 + 1e-13 * cost.max() / epsilon
    best = ot.emd2([], [], (cost / cost.max().clamp(min=1e-30)).numpy()) * cost.max()
    assert (plan * cost).sum() <= best + epsilon * np.log(min(n, m)) + 1e-4 * cost.max()


def test_a_batch_gives_what_its_problems_give_alone():
    cost = costs(6, 9, count=(2, 3)) * torch.tensor([1e-3, 1, 1e3])[:, None, None]
    solved = sinkhorn(cost, 0.01)
    assert solved.marginal_error.shape == solved.iterations.shape == (2, 3)
    alone = torch.stack([sinkhorn(problem, 0.01).plan for problem in cost.flatten(0, 1)])
    assert (solved.plan.flatten(0, 1) - alone).abs().max() < 1e-5


def test_running_out_of_iterations_is_reported():
    solved = sinkhorn(costs(64, 64), 0.001, max_iterations=0)
    assert not solved.converged
    torch.testing.assert_close(solved.marginal_error, (solved.plan.sum(1) - 1 / 64).abs().max())


@pytest.mark.parametrize("shape", [(1, 7), (7, 1), (5, 7)])
def test_half_precision_costs_give_full_precision_plans(shape):
    assert sinkhorn(torch.rand(shape).bfloat16(), 0.01).converged


def test_a_nan_cost_fails_alone():
    cost = costs(5, 6, count=(3,))
    cost[1, 2, 3] = torch.nan
    assert sinkhorn(cost, 0.01).converged.tolist() == [True, False, True]


def test_autocast_and_tf32_change_nothing(device):
    cost = costs(32, 48).to(device)
    expected = sinkhorn(cost, 0.001).plan
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, torch.bfloat16):
            assert torch.equal(sinkhorn(cost, 0.001).plan, expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("shape", "epsilon"), [((4,), 0.1), ((0, 3), 0.1), ((3, 3), 0), ((3, 3), np.nan)])
def test_bad_arguments(shape, epsilon):
    with pytest.raises(ValueError, match="must be"):
        sinkhorn(torch.zeros(shape), epsilon)
