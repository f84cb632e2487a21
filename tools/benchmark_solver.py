"""Time `sinkhorn` against POT's batched log-domain solver, on costs between real features.

    python tools/benchmark_solver.py [--device cuda] [--repeats 3]

The costs are those of stage 2: ResNet-18 maps of Fashion-MNIST, a problem for each class and branch, divided
by the calibrated scale. Exits with 1 if any of our plans is inaccurate.
"""

import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import ot
import torch
import typer
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax
from torch import Tensor

from priming.core.features.encoders import Encoder
from priming.core.features.scales import Calibration
from priming.core.losses import sinkhorn
from priming.core.losses.distances import squared_distances
from priming.imagenet.data import open_fashion

ROWS, TOLERANCE = 64, 1e-6


def real_costs(device: torch.device) -> dict[int, Tensor]:
    """`[problems, 64, columns]` by the number of columns."""
    data = open_fashion(32, held_out=False)
    encoder = Encoder("resnet18.a1_in1k", layers=range(5), size=32, readouts=["map", "mean"]).to(device)
    classes = [encoder(data.load(members[: 3 * ROWS]).data.to(device) / 255) for members in data.members]
    features = {name: torch.stack([each[name] for each in classes]) for name in classes[0]}
    calibration = Calibration()
    calibration.observe({name: x.transpose(0, 1).flatten(0, 1) for name, x in features.items()})
    costs = torch.cat(
        [
            squared_distances(features[name][:, :ROWS, 0], features[name][:, ROWS:, 0]) / (2 * scale**2)
            for name, scale in calibration.scales().items()
        ]
    )
    return {2 * ROWS: costs, ROWS: costs[..., :ROWS].contiguous()}


def marginal_error(plan: Tensor) -> Tensor:
    plan, (n, m) = plan.double(), plan.shape[-2:]
    return torch.maximum((plan.sum(-1) - 1 / n).abs().amax(-1), (plan.sum(-2) - 1 / m).abs().amax(-1))


def true_plan(cost: Tensor, epsilon: float) -> Tensor:
    """A float64 solution, independent of `sinkhorn`: SciPy's trust-region method on the semi-dual."""

    def solve(logits: np.ndarray) -> np.ndarray:
        n, m = logits.shape

        def plan(f: np.ndarray) -> np.ndarray:
            return softmax(logits + f[:, None], 0) / m

        def dual(f: np.ndarray) -> tuple[float, np.ndarray]:
            return logsumexp(logits + f[:, None], 0).mean() - f.mean(), plan(f).sum(1) - 1 / n

        def hessian(f: np.ndarray) -> np.ndarray:
            p = plan(f)
            return np.diag(p.sum(1)) - m * p @ p.T + 1e-13 * np.eye(n)

        start = ot.emd([], [], logits.max() - logits, log=True)[1]["u"]
        return plan(minimize(dual, start, jac=True, hess=hessian, method="trust-exact", tol=1e-10).x)

    plans = torch.from_numpy(np.stack([solve(x) for x in (-cost.double() / epsilon).cpu().numpy()]))
    assert marginal_error(plans).max() < 2e-8
    return plans.to(cost.device)


def timed(solve: Callable[[], Tensor], repeats: int) -> tuple[float, Tensor]:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        plan = solve()
        plan.sum().item()  # Waits for a GPU.
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), plan


def pot(cost: Tensor, epsilon: float, rounds: int = 1000) -> Tensor:
    return ot.solve_batch(cost, reg=epsilon, max_iter=rounds, tol=TOLERANCE, method="log_sinkhorn").plan


def ours(cost: Tensor, epsilon: float) -> Tensor:
    return sinkhorn(cost, epsilon, TOLERANCE).plan


def main(device: str = "cpu", repeats: int = 3) -> None:
    warnings.simplefilter("ignore")
    print("| Problems | Epsilon | POT | Ours | Ratio | Marginal error: POT, ours | L1 error: POT, ours |")
    print("|---|---|---|---|---|---|---|")
    totals, accurate = [0.0, 0.0], True
    for columns, cost in real_costs(torch.device(device)).items():
        for epsilon in (0.001, 0.01):
            truth = true_plan(cost, epsilon)
            pot(cost, epsilon, rounds=10), ours(cost, epsilon)  # Warm up.
            seconds, plans = zip(
                *(timed(partial(f, cost, epsilon), repeats) for f in (pot, ours)), strict=True
            )
            errors = [marginal_error(plan).max().item() for plan in plans]
            gaps = [(plan - truth).abs().sum((1, 2)).max().item() for plan in plans]
            totals = [a + b for a, b in zip(totals, seconds, strict=True)]
            accurate &= errors[1] <= TOLERANCE and gaps[1] <= 1e-3
            print(
                f"| {len(cost)} of {ROWS} x {columns} | {epsilon} | {seconds[0]:.2f} s | {seconds[1]:.3f} s "
                f"| {seconds[0] / seconds[1]:.0f} | {errors[0]:.1e}, {errors[1]:.1e} "
                f"| {gaps[0]:.1e}, {gaps[1]:.1e} |"
            )
    print(f"| All | | {totals[0]:.2f} s | {totals[1]:.3f} s | **{totals[0] / totals[1]:.0f}** | | |")
    raise typer.Exit(0 if accurate else 1)


if __name__ == "__main__":
    typer.run(main)
