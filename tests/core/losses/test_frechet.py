import pytest
import torch

from priming.core.errors import UserError
from priming.core.losses import Frechet
from support import golden, relative_error


def test_golden(device):
    vectors, config = golden("imagenet/fd_loss")
    frechet = Frechet(config["decay"])
    frechet.set_real(vectors["real_mean"], vectors["real_cov"])
    # The reference treats its warm-up as a full history, however short. Repeating it makes it one.
    frechet.observe(vectors["warmup"].repeat(1000, 1))
    for step in ("step0", "step1"):
        features = vectors[f"{step}.features"].to(device).requires_grad_()
        loss, stats = frechet(features)
        assert relative_error(stats["frechet"], vectors[f"{step}.fd"]) < 1e-5
        assert relative_error(loss, vectors[f"{step}.loss"]) < 1e-5
        assert relative_error(torch.autograd.grad(loss, features)[0], vectors[f"{step}.grad"]) < 1e-5


def test_closed_form_for_a_scaled_and_shifted_copy():
    real = torch.randn(200, 4)
    expected = (real.mean(0) + 3).square().sum() + real.var(0, correction=0).sum()
    assert Frechet()(2 * real + 3, real).stats["frechet"].item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("active", [torch.randn(3, 16), torch.ones(5, 16)], ids=["few", "collapsed"])
def test_singular_covariances_give_finite_gradients(active):
    active = active.clone().requires_grad_()
    Frechet()(active, torch.randn(4, 16)).loss.backward()
    assert active.grad.isfinite().all() and 0 < active.grad.abs().max() < 10


def test_state_carries_the_moments_and_eval_leaves_them():
    first, second, (a, b, real) = Frechet(0.9), Frechet(0.9), torch.randn(3, 20, 4)
    first(a, real)
    second.load_state_dict(first.state_dict())
    second.eval()(5 * a)
    assert first(b).stats["frechet"] == second(b).stats["frechet"]


def test_refusals():
    with pytest.raises(UserError, match="needs real features"):
        Frechet()(torch.randn(4, 4))
    with pytest.raises(UserError, match="Pool the maps"):
        Frechet()(torch.randn(2, 9000), torch.randn(2, 9000))
