"""Where arithmetic may be cheap, and where it must be exact."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

Frozen = TypeVar("Frozen", bound=nn.Module)


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 in hardware. Emulated, it is slower than fp32.

    The meta device stands for a GPU that does.
    """
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "meta" or torch.cpu._is_avx512_bf16_supported()


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autocast and TF32, so that fp32 products and convolutions keep all their bits."""
    with _fp32_as("ieee", "ieee"), autocast(device, bf16=False):
        yield


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Whether a GPU may round the inputs of fp32 products and convolutions to 10 bits."""
    matmul: Any = torch.backends.cuda.matmul
    before = matmul.fp32_precision == "tf32"
    with _fp32_as("tf32" if allowed else "ieee", "ieee"):
        matmul.allow_tf32 = allowed  # The compiler reads this older switch, and fails if the two disagree.
        try:
            yield
        finally:
            matmul.allow_tf32 = before


@contextmanager
def _fp32_as(on_cuda: str, on_cpu: str) -> Iterator[None]:
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch, value in zip(switches, (on_cuda, on_cuda, on_cpu), strict=True):
            switch.fp32_precision = value
        yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = value


def store_in_bf16(network: Frozen) -> Frozen:
    """Round the weights that autocast would round on every call, which halves their memory and traffic."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            module.to(torch.bfloat16)
    return network


def wants_bf16(precision: str, device: torch.device) -> bool:
    return precision == "bf16" or (precision == "auto" and has_fast_bf16(device))


def autocast(device: torch.device, bf16: bool) -> torch.autocast:
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", torch.bfloat16, enabled=bf16)
