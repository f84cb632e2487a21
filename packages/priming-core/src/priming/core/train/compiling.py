"""Whether a stage uses `torch.compile`, and on what."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn

from priming.core.console import warn
from priming.core.errors import UserError

Function = TypeVar("Function", bound=Callable[..., Any])
LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
COMPILE_FROM = 2000
"""A shorter stage is unlikely to win back the time that compiling takes."""


def compiles(asked: bool | None, device: torch.device, steps: int) -> bool:
    """As asked or, by default, for long stages if this machine has the compilers for it."""
    if asked is False or device.type == "meta" or (asked is None and steps < COMPILE_FROM):
        return False
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except RuntimeError as error:
        problem = f"torch.compile does not work here ({str(error).strip().partition(chr(10))[0]})."
        if asked:
            raise UserError(f"{problem} Use --set compile=false.") from None
        warn(f"{problem} Training goes on without it.")
        return False
    return True


def compiled(function: Function) -> Function:
    """For each shape that it meets. A stage has few, and kernels for a known shape are faster."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, 64)
    return cast(Function, torch.compile(function, dynamic=False))


def compile_blocks(network: nn.Module) -> None:
    """Compile a network's repeated blocks in place or, if it has none, all of it.

    Blocks of one shape share their code, so this takes a fraction of the time that the whole would.
    """
    for module in _blocks(network) or [network]:
        module.forward = compiled(module.forward)


def uncompile(network: nn.Module) -> None:
    for module in network.modules():
        for method in vars(module).keys() & {"forward", "read"}:
            delattr(module, method)


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The innermost members of lists that have parts of their own."""
    found: list[nn.Module] = []
    for child in module.children():
        is_block = isinstance(module, LISTS) and not isinstance(child, LISTS)
        found += _blocks(child) or ([child] if is_block and list(child.children()) else [])
    return found
