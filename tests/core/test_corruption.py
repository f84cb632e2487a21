import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from priming.core.corruption import FixedNoise, LogitNormal, Masking, default_level, pair_noise
from priming.core.errors import UserError
from priming.core.randomness import Draws


def draws(count, device="cpu", step=0):
    return Draws((0, "test", step), range(count), torch.device(device))


def zeros_into_ones(corruption, count, size, device="cpu"):
    clean = torch.zeros(count, 3, size, size, device=device)
    return corruption(clean, clean + 1, draws(count, device))


def test_fixed_noise_follows_the_resolution_unless_set(device):
    assert default_level(256) == 0.8 > default_level(64) > default_level(32)
    assert zeros_into_ones(FixedNoise(), 2, 32, device).input.unique().item() == pytest.approx(
        default_level(32)
    )
    assert zeros_into_ones(FixedNoise(level=0.25), 2, 32, device).input.unique() == 0.25


def test_logit_normal_has_the_moments_of_its_closed_form(device):
    mixed, weight, _ = zeros_into_ones(LogitNormal(), 20_000, 1, device)
    assert mixed.mean().item() == pytest.approx(0.6690, abs=0.005)
    assert weight.mean().item() == pytest.approx(2.9635, abs=0.06)


def test_masking_hides_an_exact_number_of_whole_patches(device):
    patches = torch.nn.functional.avg_pool2d(zeros_into_ones(Masking(), 4, 64, device).input, 4)
    assert patches.unique().tolist() == [0, 1] and (patches.sum((2, 3)) == 205).all()
    assert not torch.equal(patches[0], patches[1])
    with pytest.raises(UserError, match="must divide"):
        zeros_into_ones(Masking(patch=5), 1, 32)


def test_pairing_is_the_best_assignment_within_each_group(device):
    clean, noise, groups = torch.randn(20, 3, 2, 2), torch.randn(20, 3, 2, 2), torch.arange(20) % 3
    paired = pair_noise(clean.to(device), noise.to(device), groups).cpu()
    for group in range(3):
        x, n = clean[groups == group], noise[groups == group]
        best = linear_sum_assignment(torch.cdist(x.flatten(1), n.flatten(1)) ** 2)[1]
        assert torch.equal(paired[groups == group], n[best])


@given(st.integers(0, 8), st.integers(1, 8))
def test_a_rows_draws_do_not_depend_on_its_neighbours(start, count):
    part = slice(start, start + count)
    assert torch.equal(draws(16)[part].normal("a", 5), draws(99).normal("a", 5)[part])


def test_draws_differ_by_row_step_and_purpose(device):
    sources = [(draws(4, device), "a"), (draws(4, device), "b"), (draws(4, device, step=1), "a")]
    assert len(torch.cat([source.normal(purpose, 3) for source, purpose in sources]).unique()) == 36
