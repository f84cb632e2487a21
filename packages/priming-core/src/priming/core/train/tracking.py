"""`metrics.jsonl`, `progress.png` drawn from it, and `scores.jsonl`."""

import json
from array import array
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from priming.core.recipe import STAGES
from priming.core.storage import atomic, write_text, writing
from priming.core.train.dashboards import Log

POINTS = 200
"""A curve shows the means of at most this many runs of updates."""


class Tracker:
    """Appends a line for each update. Lines after `(stage, step)`, which will be done again, are dropped."""

    def __init__(self, folder: Path, stage: str, step: int, copies: Sequence[Log] = ()) -> None:
        self.copies = copies
        self.folder, self.file = folder, folder / "metrics.jsonl"
        self.series: dict[str, dict[str, array[float]]] = {}
        self.scores = folder / "scores.jsonl"
        for record in _cut_back(self.file, stage, step):
            self._remember(record)
        if self.scores.exists():
            _cut_back(self.scores, stage, step)

    def log(self, stage: str, step: int, figures: dict[str, float]) -> None:
        rounded = {name: float(f"{value:.7g}") for name, value in figures.items()}
        record = {"stage": stage, "step": step, **rounded}
        _append(self.file, record)
        self._remember(record)
        for log in self.copies:
            log(stage, step, figures)

    def log_scores(self, result: dict[str, Any]) -> None:
        _append(self.scores, result)
        for log in self.copies:
            log(result["stage"], result["step"], result["metrics"])

    def plot(self) -> None:
        from matplotlib.figure import Figure

        if not self.series:
            return
        figure = Figure(figsize=(5 * len(self.series), 5), layout="constrained")
        columns = figure.subplots(2, len(self.series), squeeze=False).T
        for (stage, series), column in zip(self.series.items(), columns, strict=True):
            steps, *curves = series
            for axes, name in zip(column, curves, strict=True):
                x, y = _thin(series[steps]), _thin(series[name])
                axes.plot(x, y, marker="." if len(x) < 20 else None)
                axes.set(xlabel="update", ylabel=name, yscale="log" if y.min() > 0 else "linear")
            column[0].set_title(stage)
        with atomic(self.folder / "progress.png") as temporary:
            figure.savefig(temporary, format="png", dpi=90)

    def _remember(self, record: dict[str, Any]) -> None:
        for name, value in {key: record[key] for key in ("step", headline(record), "grad_norm")}.items():
            self.series.setdefault(record["stage"], {}).setdefault(name, array("d")).append(value)


def headline(figures: dict[str, float]) -> str:
    """Which figure shows progress. A loss that is divided by its own value does not."""
    return next(name for name in ("mse", "frechet", "loss") if name in figures)


def _append(path: Path, record: dict[str, Any]) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


def _cut_back(path: Path, stage: str, step: int) -> list[dict[str, Any]]:
    """Keep the lines up to an update, and return them."""
    kept = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, KeyError, TypeError):  # A kill can cut the last line short.
            record = json.loads(line)
            if (STAGES.index(record["stage"]), record["step"]) <= (STAGES.index(stage), step):
                kept.append(record)
    write_text(path, "".join(json.dumps(record) + "\n" for record in kept))
    return kept


def _thin(values: "array[float]") -> np.ndarray:
    size = -(-len(values) // POINTS)
    return np.array([np.mean(values[start : start + size]) for start in range(0, len(values), size)])
