"""Jacobian alignment of checkpoints, in the branches and under the objective of stage 2."""

import json
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from priming.core.console import progress, say
from priming.core.errors import UserError
from priming.core.features.encoders import Features
from priming.core.features.scales import CALIBRATION_CHUNK, CALIBRATION_SAMPLES
from priming.core.losses import OptimalTransport, PairObjective
from priming.core.matching import DistributionMatching
from priming.core.metrics.alignment import principal_directions, responses
from priming.core.randomness import Draws, seeds
from priming.core.sampling import claim_folder
from priming.core.storage import atomic, checksum, write_text
from priming.core.train.memory import even_parts
from priming.core.train.run_folder import RunFolder
from priming.imagenet.model import ImageModel
from priming.imagenet.task import ImageTask

DRAWS = 3
"""Of real and reference samples, over which each gradient is averaged."""
MAX_BRANCHES = 12
CHUNK = 8
"""Samples that share a backward pass."""


class Budget(NamedTuple):
    """In each of `classes`, `rank` directions are fitted to `num` samples, and `probes` are measured."""

    classes: int
    num: int
    rank: int
    probes: int


class Aligner:
    """Every model gets the same noise, real images and random directions."""

    def __init__(self, task: ImageTask, patterns: list[str], budget: Budget) -> None:
        self.task, self.budget, self.stage = task, budget, task.recipe.posttrain
        objective = (
            self.stage.objective if isinstance(self.stage.objective, PairObjective) else OptimalTransport()
        )
        self.matching = DistributionMatching(task.encoders(task.device, False), objective)
        known = list(
            self.matching.encode(task.images(task.dataset.load(np.zeros(1, int)).data.to(task.device)))
        )
        self.titles = {
            name: self.stage.encoders[int(name.split("/")[0])].name + name[name.index("/") :]
            for name in known
        }
        self.branches = [name for name in known if any(fnmatch(self.titles[name], p) for p in patterns)]
        if patterns and not self.branches:
            raise UserError(
                f"No branch matches --branch. The branches are: {', '.join(self.titles.values())}."
            )
        self.branches = self.branches or known[:: -(-len(known) // MAX_BRANCHES)]
        indices = task.dataset.subset(task.recipe.seed, CALIBRATION_SAMPLES)
        for part in even_parts(len(indices), CALIBRATION_CHUNK):
            self.matching.calibration.observe(self._real(indices[part]))

    def measure(self, model: ImageModel) -> dict[str, float]:
        """The alignment of each branch, averaged over the classes."""
        labels, found = self.task.labels_in(model, self.task.dataset), []
        count = min(self.budget.classes, len(labels))
        with progress("Aligning", count) as advance:
            for group in (i * len(labels) // count for i in range(count)):
                found.append(self._measure_class(model, group, int(labels[group])))
                advance()
        return {self.titles[name]: float(np.mean([each[name] for each in found])) for name in self.branches}

    def _measure_class(self, model: ImageModel, group: int, label: int) -> dict[str, float]:
        noise = model.noise(Draws(("align", group), range(self.budget.num), model.device), "active")
        batches = [
            self._gradients(model, group, label, noise, part)
            for part in even_parts(len(noise), self.stage.active)
        ]
        gradients = {name: torch.cat([batch[name] for batch in batches]) for name in self.branches}
        generator, parameters = (
            torch.Generator(model.device).manual_seed(group),
            list(model.generator.parameters()),
        )
        sums = {name: torch.zeros(2, device=model.device) for name in self.branches}
        first, second = even_parts(len(noise), -(-len(noise) // 2))
        for fitted, measured in ((first, second), (second, first)):
            bases = {name: principal_directions(x[fitted], self.budget.rank) for name, x in gradients.items()}
            for chunk in noise[measured][: -(-self.budget.probes // 2)].split(CHUNK):
                for name, x in self._generate(model, chunk, label).items():
                    sums[name] += responses(x.flatten(1), parameters, bases[name], generator)
        return {name: (inside / anywhere).item() for name, (inside, anywhere) in sums.items()}

    def _gradients(self, model: ImageModel, group: int, label: int, noise: Tensor, part: slice) -> Features:
        """The direction `[samples, dim]` in which the loss asks each sample's features to move."""
        with torch.no_grad():
            active = {name: x[None] for name, x in self._generate(model, noise[part], label).items()}
        leaves, members = [x.requires_grad_() for x in active.values()], self.task.dataset.members[group]
        for draw in range(DRAWS):
            key = ("align", group, part.start, draw)
            chosen = np.resize(np.random.default_rng(seeds(*key)).permutation(members), self.stage.real)
            others = model.noise(Draws(key, range(self.stage.reference), model.device), "reference")
            with torch.no_grad():
                sides = self._generate(model, others, label), self._real(chosen)
            reference, real = ({name: x[None] for name, x in side.items()} for side in sides)
            self.matching.compare(
                active, reference, real, self.matching.scales(reference, real)
            ).loss.backward()
        return {
            name: F.normalize(x.grad[0].flatten(1), eps=1e-30)
            for name, x in zip(active, leaves, strict=True)
            if x.grad is not None
        }

    def _generate(self, model: ImageModel, noise: Tensor, label: int) -> Features:
        labels = torch.full((len(noise),), label, device=model.device)
        return self._encode(model.codec.decode(model.generator(noise, labels)))

    def _real(self, indices: np.ndarray) -> Features:
        return self._encode(self.task.images(self.task.dataset.load(indices).data.to(self.task.device)))

    def _encode(self, images: Tensor) -> Features:
        features = self.matching.encode(images)
        return {name: features[name] for name in self.branches}


def checkpoints(sources: list[Path]) -> Iterator[Path]:
    """A run folder stands for its checkpoints of stage 1."""
    for source in sources:
        found = RunFolder(source.expanduser()).checkpoints()
        yield from [path for (stage, _), path in found.items() if stage == 0] or [source]


def write_alignment(
    task: ImageTask, sources: list[Path], weights: str, patterns: list[str], budget: Budget, out: Path | None
) -> list[dict[str, Any]]:
    sums = [checksum(ImageModel.snapshot(source, weights).weights[weights]) for source in sources]
    record = {"models": sums, "data": task.dataset.fingerprint, "branches": patterns, **budget._asdict()}
    aligner, results = Aligner(task, patterns, budget), []
    out = claim_folder(out, record | {"posttrain": task.recipe.to_table()["posttrain"]})
    for source in sources:
        model = ImageModel.load(source, weights, task.device)
        facts = {"model": str(source), "stage": model.config["stage"], "step": model.config["step"]}
        results.append(facts | {"weights": weights, "alignment": aligner.measure(model)})
    write_text(out / "alignment.json", json.dumps(results, indent=2) + "\n")
    _plot(results, out / "alignment.png")
    say(f"The figures are in {out / 'alignment.json'}, and their plot is {out / 'alignment.png'}")
    return results


def _plot(results: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for name in results[0]["alignment"]:
        axes.plot([each["alignment"][name] for each in results], marker="o", label=name.replace("$", r"\$"))
    axes.axhline(1, color="grey", linestyle=":", label="a random subspace")
    axes.set_xticks(range(len(results)), [f"{each['stage']}\n{each['step']:,}" for each in results])
    axes.set(xlabel="update", ylabel="alignment", yscale="log")
    figure.legend(loc="outside right upper", fontsize="small")
    with atomic(path) as temporary:
        figure.savefig(temporary, format="png", dpi=100)
