"""From a layer's output to branches `[samples, positions, dim]`."""

from typing import Annotated

from einops import rearrange
from pydantic import StringConstraints
from torch import Tensor

from priming.core.errors import UserError

Readout = Annotated[str, StringConstraints(pattern=r"^(map|(mean|std)(_[1-9][0-9]*)?)$")]
"""`map` is the output itself. `mean` and `std` pool all positions; `mean_2` pools 2 x 2 windows."""


def tiles(output: Tensor, readout: str) -> bool:
    """Whether the readout's windows, if it has any, divide the output."""
    window = readout.partition("_")[2]
    return not window or (output.ndim == 4 and all(side % int(window) == 0 for side in output.shape[2:]))


def read_out(output: Tensor, readout: str) -> Tensor:
    """One readout of vectors `[n, dim]`, tokens `[n, tokens, dim]` or a map `[n, dim, height, width]`."""
    statistic, _, window = readout.partition("_")
    if not 2 <= output.ndim <= 4:
        raise UserError(f"An encoder's outputs must have 2 to 4 axes, not the shape {list(output.shape)}.")
    if window:
        size = int(window)
        cells = rearrange(output, "n c (h p) (w q) -> n (h w) (p q) c", p=size, q=size)
    else:
        tokens = (
            output.flatten(2).mT if output.ndim == 4 else output.reshape(len(output), -1, output.shape[-1])
        )
        if statistic == "map":
            return tokens
        cells = tokens[:, None]
    cells = cells.float()
    mean = cells.mean(2, keepdim=True)
    return mean[:, :, 0] if statistic == "mean" else ((cells - mean).square().mean(2) + 1e-6).sqrt()
