import pytest
import torch
from torch import nn

from priming.core.train.ema import ema_decay, update_average
from priming.core.train.muon import Muon
from priming.core.train.optimiser import Optimiser, OptimiserSettings
from support import golden, relative_error


@pytest.mark.parametrize("bf16", [False, True])
def test_golden(device, bf16):
    vectors, config = golden("imagenet/muon")
    network, parameters = nn.ModuleDict(), {}
    for name in ("tall", "wide", "square", "aux"):
        network[name] = nn.Module() if name == "aux" else nn.Linear(1, 1, bias=False)
        network[name].weight = parameters[name] = nn.Parameter(vectors[f"initial.{name}"].clone().to(device))
    optimiser = Optimiser(network, OptimiserSettings(name="muon", lr=config["lr"]), bf16)
    for step in range(3):
        for name, parameter in parameters.items():
            parameter.grad = vectors[f"grad{step}.{name}"].to(device)
        optimiser.step(config["lr"])
        for name, parameter in parameters.items():
            start = vectors[f"initial.{name}"]
            error = relative_error(parameter.cpu() - start, vectors[f"after{step}.{name}"] - start)
            assert error < (1e-4 if name == "aux" else 8e-2)


def test_muon_agrees_with_torchs():
    start = [torch.randn(shape) for shape in [(24, 8), (24, 8), (8, 16)]]
    ours, theirs = ([nn.Parameter(x.clone()) for x in start] for _ in range(2))
    rules = [Muon(ours, 0.1, weight_decay=0.2), torch.optim.Muon(theirs, 0.1, weight_decay=0.2)]
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for rule in rules:
            rule.step()
    assert all(
        relative_error(a - x, b.detach() - x) < 0.05 for a, b, x in zip(ours, theirs, start, strict=True)
    )


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [0, 1, 2, 2, 2]), ("linear", [0, 1, 2, 4 / 3, 2 / 3]), ("cosine", [0, 1, 2, 1.5, 0.5])],
)
def test_schedules(schedule, rates):
    settings = OptimiserSettings(name="adamw", lr=2, warmup=2, schedule=schedule)
    assert [settings.rate(step, 5) for step in range(5)] == pytest.approx(rates)


def test_clipping_returns_the_norm_before_it():
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.grad = torch.tensor([[3.0, 4.0]])
    assert Optimiser(layer, OptimiserSettings(name="adamw", lr=1, clip=1), False).clip() == 5
    assert layer.weight.grad[0].tolist() == pytest.approx([0.6, 0.8], rel=1e-5)


@pytest.mark.parametrize("steps", [10, 8000])
def test_a_short_runs_average_holds_its_late_weights(steps):
    average, online = nn.Linear(1, 1), nn.Linear(1, 1)
    for step in range(steps):
        nn.init.constant_(online.weight, (step + 1) / steps)
        update_average(average, online, ema_decay(0.9999, step))
    assert 0.9 < average.weight.item() < 1


def test_the_decay_settles_at_its_setting():
    assert ema_decay(0.999, 0) == 0 and ema_decay(0.999, 20_000) == 0.999
