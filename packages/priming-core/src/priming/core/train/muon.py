"""Muon (Jordan et al., 2024): momentum, orthogonalised by a Newton-Schulz iteration."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor


def orthogonalise(x: Tensor) -> Tensor:
    """Push the singular values of each matrix in `x [batch, rows, columns]` towards 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """The rule of `torch.optim.Muon`, with two differences in how it is computed.

    Matrices of one shape are iterated as one batch. And the iteration runs in `dtype`: always using bf16
    would be slow on hardware without it, and would turn rounding noise into visibly different fp32 runs.
    """

    def __init__(
        self,
        matrices: Iterable[Tensor],
        lr: float,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__(matrices, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
                    if not self.state[weight]:
                        self.state[weight]["momentum"] = torch.zeros_like(weight)
            for (rows, columns), weights in by_shape.items():
                grads = [weight.grad for weight in weights]
                momenta = [self.state[weight]["momentum"] for weight in weights]
                torch._foreach_lerp_(momenta, grads, 1 - group["momentum"])
                nesterov = torch.stack(torch._foreach_lerp(grads, momenta, group["momentum"]))
                updates = orthogonalise(nesterov.to(self.dtype)).to(nesterov.dtype).contiguous()
                if group["weight_decay"]:
                    torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                size = group["lr"] * max(1, rows / columns) ** 0.5
                torch._foreach_add_(weights, updates.unbind(), alpha=-size)
