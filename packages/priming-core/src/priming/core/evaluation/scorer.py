"""Scores, with what was scored against what."""

import statistics
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from priming.core import distributed
from priming.core.console import printable
from priming.core.data.dataset import Dataset
from priming.core.errors import UserError
from priming.core.evaluation import references
from priming.core.evaluation.judges import Judge, Scores, View
from priming.core.evaluation.references import Reference
from priming.core.evaluation.summaries import MAX_KEPT, Summary, extract, summarise
from priming.core.metrics.coverage import precision_recall
from priming.core.metrics.inception_score import inception_score
from priming.core.metrics.moments import frechet_distance, matrix_root
from priming.core.precision import full_precision
from priming.core.recipe import EvaluateSettings
from priming.core.task import Model, Task

FEW = "Few samples bias the Fréchet distance upward. Compare scores only at equal counts."


class Scorer:
    """The recipe's metrics, with their encoders and references, for `model` or for models of this run.

    Under torchrun, every process makes each call, and encodes a share of the images.
    """

    def __init__(self, task: Task, model: Model | None) -> None:
        self.task, self.settings = task, task.recipe.evaluate
        known, asked = task.metrics(model), self.settings.metrics
        if unknown := [name for name in asked if name not in known]:
            raise UserError(f"There is no metric {unknown[0]!r}. The metrics are: {', '.join(known)}.")
        self.metrics = [known[name] for name in dict.fromkeys(asked)]
        self.judges = [judge for metric in self.metrics for judge in metric.judges]
        self.notes = [metric.absent for metric in self.metrics if not metric.judges]
        if not self.judges:
            raise UserError(" ".join(self.notes))
        if model:
            check_held_out(self.settings, model)
        self.stored = {judge.name: found for judge in self.judges if (found := self._stored(judge))}
        self.real = task.open_dataset(held_out=True) if len(self.stored) < len(self.judges) else None
        task.fetch([judge.encoder for judge in self.judges])
        networks = {settings: settings.build(task.device) for settings in {j.encoder for j in self.judges}}
        self.encoders = {judge.view: networks[judge.encoder] for judge in self.judges}
        self.keep = {judge.view for judge in self.judges if judge.prefix is not None}
        blank = torch.zeros(1, 3, task.resolution, task.resolution, device=task.device)
        for judge in (judge for judge in self.judges if judge.name in self.stored and task.of_images):
            summary, origin = self.stored[judge.name]
            if (dim := extract(judge.view, self.encoders[judge.view], blank).shape[1]) != len(summary.mean):
                raise UserError(
                    f"{origin['name']} has {len(summary.mean):,} features, and {judge.encoder.label} gives "
                    f"{dim:,}. It was made with another encoder."
                )

    def check(self, model: Model) -> None:
        """Refuse now what `score_model` would refuse later."""
        check_held_out(self.settings, model)
        references.check_count(min(self.settings.num, len(self.real or range(self.settings.num))))
        self.task.samples_like(model, self.real, self.settings.num, 0, range(0))

    def score_model(self, model: Model, seeds: Sequence[int]) -> dict[str, Any]:
        self.check(model)
        num, runs = self.settings.num, []
        for seed in seeds:
            samples = self.task.samples_like(model, self.real, num, seed, distributed.share(num))
            runs.append(
                self._compare(summarise(self.encoders, self.keep, samples, num, f"Scoring seed {seed}"))
            )
        facts = {"seed": seeds[0], "seeds": list(seeds), "weights": model.weights}
        return self._result(
            runs, num, facts | {key: model.config[key] for key in ("stage", "step")}, model.config
        )

    def score_samples(self, samples: Dataset, num: int | None) -> dict[str, Any]:
        """Of up to `num` of another model's images."""
        num = min(num or len(samples), len(samples))
        found = references.measure(self.task, samples, self.encoders, self.keep, num)
        scores = self._compare({view: each.summary for view, each in found.items()})
        return self._result([scores], num, {"weights": None}, None)

    def format(self, result: dict[str, Any]) -> str:
        return format_scores(result)

    @cached_property
    def references(self) -> dict[str, Reference]:
        if self.real is None:
            return self.stored
        judges = [judge for judge in self.judges if judge.name not in self.stored]
        encoders = {judge.view: self.encoders[judge.view] for judge in judges}
        measured = references.measure(self.task, self.real, encoders, self.keep, MAX_KEPT)
        return self.stored | {judge.name: measured[judge.view] for judge in judges}

    def _stored(self, judge: Judge) -> Reference | None:
        if self.settings.stats:
            return references.choose(judge, self.settings.stats, self.task.resolution, len(self.judges) == 1)
        if judge.published:
            return references.published(judge, self.task.resolution)
        if self.settings.reference == "published":
            raise UserError(f"There are no published statistics in {judge.encoder.label}. Try --metric fid.")
        return None

    def _compare(self, generated: dict[View, Summary]) -> dict[str, Scores]:
        """The scores of each judge."""
        found = {}
        for judge in self.judges:
            ours, theirs = generated[judge.view], self.references[judge.name].summary
            found[judge.name] = scores = {judge.name: distance(ours, theirs)}
            if judge.prefix is not None and ours.features is not None and theirs.features is not None:
                shares = precision_recall(ours.features, theirs.features.to(ours.features))
                scores[f"{judge.prefix}precision"], scores[f"{judge.prefix}recall"] = shares
            if judge.classifies and ours.features is not None:
                network: Any = self.encoders[judge.view].network
                with full_precision(self.task.device):
                    scores[f"{judge.prefix}score"] = inception_score(ours.features @ network.fc.weight.T)
        return found

    def _result(
        self, runs: list[dict[str, Scores]], num: int, facts: dict[str, Any], config: dict[str, Any] | None
    ) -> dict[str, Any]:
        per_seed = [{name: x for scores in run.values() for name, x in scores.items()} for run in runs]
        per_seed = [
            each | {k: x for m in self.metrics for k, x in m.combine(each).items()} for each in per_seed
        ]
        judges = [{"scores": list(runs[0][j.name]), **self._provenance(j, config)} for j in self.judges]
        counts = [num, *(each["reference"]["num_samples"] or num for each in judges)]
        notes = self.notes + [FEW] * (min(counts) < 10_000)
        return {
            "metrics": {name: statistics.fmean(each[name] for each in per_seed) for name in per_seed[0]},
            **({"per_seed": per_seed} if len(runs) > 1 else {}),
            "num_samples": num,
            **facts,
            "encoder": judges[0]["encoder"],
            "reference": judges[0]["reference"],
            "judges": judges,
            **({"note": " ".join(notes)} if notes else {}),
        }

    def _provenance(self, judge: Judge, config: dict[str, Any] | None) -> dict[str, Any]:
        summary, origin = self.references[judge.name]
        origin = {"num_samples": None, "resolution": None} | origin
        fingerprint, held_out = origin.pop("fingerprint", None), origin.pop("held_out", False)
        trained_on = (
            fingerprint is not None and config is not None and fingerprint == config["data"]["fingerprint"]
        )
        split = "training" if trained_on else "held-out" if held_out else "unknown"
        encoder = {
            "name": judge.encoder.label,
            "size": getattr(self.encoders[judge.view].network, "size", None),
            "dim": len(summary.mean),
            "used_in_training": config and judge.encoder.label in config["training_encoders"],
        }
        split = "published" if origin.pop("published", False) else split
        return {"encoder": encoder, "reference": origin | {"split": split}}


def check_held_out(settings: EvaluateSettings, model: Model) -> None:
    if "fd" in settings.metrics and settings.encoder.label in model.config["training_encoders"]:
        raise UserError(
            f"This model was trained in {settings.encoder.label}, so a score there would flatter it. "
            "Choose another with --set evaluate.encoder.name=NAME."
        )


@torch.no_grad()
def distance(ours: Summary, theirs: Summary) -> float:
    mean, covariance = (x.to(ours.mean.device) for x in (theirs.mean, theirs.covariance))
    return max(frechet_distance(ours.mean, ours.covariance, mean, matrix_root(covariance)).item(), 0.0)


def format_scores(result: dict[str, Any]) -> str:
    splits = {"training": "the training data", "held-out": "held out", "published": "published"}
    uses = {True: "USED IN TRAINING", False: "held out", None: "training may have used it"}
    names = {"fd": "Fréchet distance", "fid": "FID", "fdr5": "FDr5", "fdr6": "FDr6"}

    def score(name: str) -> tuple[str, str]:
        values = [each[name] for each in result.get("per_seed", ())]
        spread = f" ± {statistics.stdev(values):.2g}" if values else ""
        return names.get(name, name.replace("_", " ")), f"{result['metrics'][name]:.4g}{spread}"

    source = f"the {result['weights']} weights" if result["weights"] else result["model"]
    seeds = f", for each of {len(result['per_seed'])} seeds" if "per_seed" in result else ""
    rows = [("samples", f"{result['num_samples']:,}, from {source}{seeds}")]
    for judge in result["judges"]:
        encoder, reference = judge["encoder"], judge["reference"]
        count = f"{reference['num_samples']:,} of " if reference["num_samples"] else ""
        split = splits.get(reference["split"], "may overlap the training data")
        rows += [
            ("", ""),
            *map(score, judge["scores"]),
            ("reference", f"{count}{reference['name']} ({split})"),
        ]
        rows.append(("encoder", f"{encoder['name']} ({uses[encoder['used_in_training']]})"))
    judged = {name for judge in result["judges"] for name in judge["scores"]}
    rows += [("", ""), *(score(name) for name in result["metrics"] if name not in judged)]
    lines = [f"{label:21}{text}".rstrip() for label, text in rows]
    return printable("\n".join([*lines, result.get("note", "")]).rstrip())
