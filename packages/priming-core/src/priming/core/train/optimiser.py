"""The update rule of a stage: Muon with AdamW or AdamW alone, a schedule, and clipping."""

import math
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from priming.core.settings import Settings
from priming.core.train.muon import Muon

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimiserSettings(Settings):
    name: Literal["muon", "adamw"]
    """`muon` is for the weights of linear layers, and leaves the other parameters to AdamW."""
    lr: PositiveFloat
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    momentum: Beta = 0.95
    weight_decay: NonNegativeFloat = 0
    clip: NonNegativeFloat = 0
    """The largest gradient norm; 0 for no limit."""
    warmup: NonNegativeInt = 0
    warmup_from: NonNegativeFloat = 0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up. The last two fall to 0 at the stage's end."""

    def rate(self, step: int, steps: int) -> float:
        """The learning rate of update `step`, counted from 0."""
        if step < self.warmup:
            return self.warmup_from + (self.lr - self.warmup_from) * step / self.warmup
        done = (step - self.warmup) / (steps - self.warmup)
        factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.lr * factors[self.schedule]


class Optimiser:
    """Updates a network. Its state is stored by parameter name."""

    def __init__(self, network: nn.Module, settings: OptimiserSettings, bf16: bool) -> None:
        self.settings = s = settings
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        linear = {m.weight for m in network.modules() if isinstance(m, nn.Linear) and s.name == "muon"}
        matrices = [p for p in self.parameters.values() if p in linear]
        others = [p for p in self.parameters.values() if p not in linear]
        self.rules: list[torch.optim.Optimizer] = []
        if matrices:
            dtype = torch.bfloat16 if bf16 else torch.float32
            self.rules.append(Muon(matrices, s.lr, s.momentum, s.weight_decay, dtype))
        if others:
            fused = others[0].device.type in ("cpu", "cuda")
            self.rules.append(torch.optim.AdamW(others, s.lr, s.betas, 1e-8, s.weight_decay, fused=fused))

    def clip(self) -> Tensor:
        """Limit the gradient, and return the norm that it had."""
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None])
        if self.settings.clip:
            nn.utils.clip_grads_with_norm_(self.parameters.values(), self.settings.clip, norm)
        return norm

    def step(self, lr: float) -> None:
        for rule in self.rules:
            rule.param_groups[0]["lr"] = lr
            rule.step()
            rule.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        states = {p: state for rule in self.rules for p, state in rule.state.items()}
        return {name: states[p] for name, p in self.parameters.items() if p in states}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        states = {self.parameters[name]: state for name, state in stored.items()}
        for rule in self.rules:
            own = enumerate(rule.param_groups[0]["params"])
            rule.load_state_dict(rule.state_dict() | {"state": {i: states[p] for i, p in own if p in states}})
