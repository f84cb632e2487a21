import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from priming.world import winograd
from support import relative_error


@given(st.integers(1, 3), st.integers(1, 13), st.integers(1, 13), st.sampled_from([1, 1500, 2**22]))
def test_outputs_and_gradients_are_those_of_the_convolution(batch, height, width, block):
    conv = torch.nn.Conv2d(5, 7, 3, padding=1).requires_grad_(False)
    x, weights = (
        torch.randn(batch, 5, height, width, requires_grad=True),
        torch.randn(batch, 7, height, width),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "BLOCK", block)
        got, want = winograd.Winograd(conv)(x), conv(x)
        gradients = [torch.autograd.grad(y, x, weights)[0] for y in (got, want)]
    assert relative_error(got, want) < 2e-5 and relative_error(*gradients) < 2e-5


def test_only_wide_plain_convolutions_are_replaced():
    changes = [{}, {"stride": 2}, {"groups": 2}, {"padding_mode": "reflect"}, {"out_channels": 8}]
    sizes = {"in_channels": 256, "out_channels": 256, "kernel_size": 3, "padding": 1}
    network = torch.nn.Sequential(*(torch.nn.Conv2d(**sizes | change) for change in changes))
    winograd.use_winograd(network)
    assert [isinstance(layer, winograd.Winograd) for layer in network] == [True] + 4 * [False]
