"""Whether a stage uses `torch.compile`."""

import torch

from priming.core.console import warn
from priming.core.errors import UserError

COMPILE_FROM = 2000
"""A shorter stage is unlikely to win back the time that compiling takes."""


def compiles(asked: bool | None, device: torch.device, steps: int) -> bool:
    """As asked or, by default, for long stages on a GPU if this machine has the compilers for it."""
    if asked is False or (asked is None and (device.type != "cuda" or steps < COMPILE_FROM)):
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
