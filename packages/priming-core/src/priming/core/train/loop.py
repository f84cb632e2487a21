"""The one training loop, for both stages and every task."""

import copy
import math
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from priming.core import distributed
from priming.core.console import progress, say, warn
from priming.core.data.prefetch import prefetch
from priming.core.errors import UserError
from priming.core.evaluation.scorer import Scorer
from priming.core.precision import tf32
from priming.core.recipe import STAGES
from priming.core.recipe_files import without_paths
from priming.core.snapshot import Snapshot
from priming.core.storage import checksum
from priming.core.task import Task
from priming.core.train.compiling import uncompile
from priming.core.train.dashboards import check_installed, dashboards
from priming.core.train.ema import update_average
from priming.core.train.optimiser import Optimiser
from priming.core.train.posttrain import Posttrain
from priming.core.train.pretrain import Pretrain
from priming.core.train.run_folder import RunFolder
from priming.core.train.signals import Interrupted, deferred_signals
from priming.core.train.stage import Stage
from priming.core.train.tracking import Tracker, headline


def train(task: Task, out: Path, last: str = "posttrain") -> Path:
    """Run the recipe up to the stage `last` in the folder `out`, from its newest checkpoint if it has one.

    Returns the path of the final picture of samples.
    """
    trainer = Trainer(task, RunFolder(out), last)  # Before the process group, whose waits can time out.
    if task.recipe.evaluate.every and "posttrain" in task.recipe.stages(last):
        trainer.scorer = task.scorer(None)
    with distributed.process_group(task.device), ExitStack() as stack:
        check_processes(task, last, distributed.world_size())
        if distributed.rank() == 0:
            stack.enter_context(trainer.folder.locked())
        trainer.run(last, stack)
    return trainer.picture()


def rows_to_share(task: Task, last: str) -> dict[str, int]:
    """The settings that limit the number of processes, since each needs a row of the batch."""
    recipe = task.recipe
    rows = {"pretrain.batch": recipe.pretrain.batch} if recipe.pretrain.steps else {}
    runs = last == "posttrain" and recipe.posttrain.steps
    return rows | ({"posttrain.groups": recipe.posttrain.groups} if runs else {})


def check_processes(task: Task, last: str, processes: int) -> None:
    for key, rows in rows_to_share(task, last).items():
        if rows < processes:
            raise UserError(f"{processes} processes cannot share {key} = {rows}. Use fewer, or raise that.")


def describe(task: Task) -> dict[str, Any]:
    """The config of an untrained model. A model may be shared, so it names no folder of this machine."""
    public = without_paths(task.recipe.to_table())
    return {
        "task": task.model_type.task,
        "architecture": public["model"],
        **task.describe(),
        "weights": task.recipe.weights,
        "stage": STAGES[0],
        "step": 0,
        "data": {"fingerprint": task.dataset.fingerprint, "packaged": task.recipe.data.path is None},
        "init": None,
        "training_encoders": [],
        "recipe": public,
    }


class Trainer:
    """Holds the online and averaged models, and where the run has got to."""

    def __init__(self, task: Task, folder: RunFolder, last: str = "posttrain") -> None:
        self.task, self.recipe, self.folder = task, task.recipe, folder
        check_installed(self.recipe)
        needs = task.needs(last)
        if task.data_path() and not all(file.cached() for file in task.downloads(needs)):
            task.outline()  # A wrong path shows before a long download, and a refusal before long decoding.
        task.fetch(needs)
        self.config = describe(task)
        self.scorer: Scorer | None = None

    def find_start(self) -> tuple[Snapshot | None, dict[str, Any] | None]:
        """The weights to begin with, and the checkpoint that they are from if the run resumes."""
        newest, initial = self.folder.newest(), None
        if self.recipe.init and (newest is None or self.recipe.init.exists()):
            initial = self._read_init(self.recipe.init)
        if newest is None:
            return initial, None
        path, checkpoint = newest
        stored = checkpoint["config"]
        self.folder.check_same_run(self.config, stored, self.recipe)
        self.config |= {key: stored[key] for key in ("stage", "step", "init", "training_encoders")}
        checkpoint["path"] = path
        return Snapshot(stored, {which: checkpoint[which] for which in ("online", "ema")}), checkpoint

    def run(self, last: str, stack: ExitStack) -> None:
        """`stack` closes what the run opens."""
        start, checkpoint = self.find_start()
        distributed.least(0, self.task.device)  # Every process has read the folder before any writes to it.
        self._build_models(start)
        self.kept: list[list[str | int]] = checkpoint["kept"] if checkpoint else []
        stage_name, step = self.config["stage"], self.config["step"]
        if checkpoint:
            say(f"Resuming from {checkpoint['path']}")
        # Both stages are built first, so that a missing encoder stops the run before any work is done.
        stages = [
            kind(self.task, self.online)
            for kind in (Pretrain, Posttrain)[STAGES.index(stage_name) : STAGES.index(last) + 1]
            if self.recipe.stage(kind.name).steps > (step if kind.name == stage_name else 0)
        ]
        if self.scorer:
            self.scorer.check(self.online)
        self.leads = distributed.rank() == 0
        if stages:
            size, data = sum(p.numel() for p in self.online.generator.parameters()), self.task.dataset
            where = f"{distributed.world_size()} x {self.online.device.type}"
            say(f"Training {size:,} parameters on {where}, with {len(data):,} samples of {data.name}")
        if self.leads:
            self.folder.write_recipe(self.recipe)
            copies = stack.enter_context(dashboards(self.recipe, self.folder.path))
            self.tracker = Tracker(self.folder.path, stage_name, step, copies)
            self.task.preview(None, self.folder.path / "samples" / "real.png")
            if not stages:  # A kill may have come between the last checkpoint and these files.
                self._snapshot().save(self.folder.path / "model")
                self._show()
        while stages:
            stage = stages.pop(0)
            self._run_stage(stage, checkpoint if stage.name == stage_name else None)
            uncompile(self.online)

    def picture(self) -> Path:
        name = f"{self.config['stage']}-{self.config['step']:08d}-{self.recipe.weights}.png"
        return self.folder.path / "samples" / name

    def _read_init(self, source: Path) -> Snapshot:
        initial = self.task.model_type.snapshot(source)
        if key := self.task.check_init(initial.config, self.config):
            there, here = (str(config[key])[:200] for config in (initial.config, self.config))
            raise UserError(f"{source} does not fit this run: its {key} is {there}, and here it is {here}.")
        default = initial.weights[initial.config["weights"]]
        initial.weights = {"online": default, "ema": default} | initial.weights
        self.config["init"] = checksum(initial.weights["online"])
        self.config["training_encoders"] = initial.config["training_encoders"]
        return initial

    def _build_models(self, start: Snapshot | None) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.recipe.seed)
            self.online = self.task.model_type(self.config).to(self.task.device)
        self.ema = copy.copy(self.online)  # It shares the frozen parts.
        self.ema._modules = dict(self.online._modules, generator=copy.deepcopy(self.online.generator))
        self.ema.generator.requires_grad_(False).eval()
        self.models = {"online": self.online, "ema": self.ema}
        for which, model in self.models.items():
            model.weights = which
            if start:
                model.generator.load_state_dict(start.weights[which])

    def _run_stage(self, stage: Stage, checkpoint: dict[str, Any] | None) -> None:
        recipe, settings = self.recipe, stage.settings
        first = checkpoint["config"]["step"] if checkpoint else 0
        rule, span = settings.optimiser_at(max(0, first - 1))
        optimiser = Optimiser(self.online.generator, rule, stage.bf16)
        stage.start(checkpoint["stage"] if checkpoint else None)
        if checkpoint:
            optimiser.load_state_dict(checkpoint["optimiser"])
        used = {*self.config["training_encoders"], *(e.label for e in recipe.encoders(stage.name))}
        self.config["training_encoders"] = sorted(used)
        steps, warned, clock = range(first, settings.steps), False, time.perf_counter()
        with (
            deferred_signals() as signals,
            closing(prefetch(stage.fetch, steps, recipe.data.workers)) as batches,
            progress(stage.name, settings.steps, first) as advance,
        ):
            for step, fetched in zip(steps, batches, strict=True):
                if step not in span:
                    rule, span = settings.optimiser_at(step)
                    optimiser = Optimiser(self.online.generator, rule, stage.bf16)
                figures = self._gather(_accumulate(stage, fetched, step), optimiser.clip(), signals)
                if not math.isfinite(figures["loss"] + figures["grad_norm"]):
                    raise UserError(
                        f"The loss or its gradient is not finite at {stage.name} update {step + 1}. "
                        f"No checkpoint holds it. Try a lower {stage.name}.optimiser.lr, or precision=fp32."
                    )
                figures["lr"] = rule.rate(step - span.start, len(span))
                optimiser.step(figures["lr"])
                update_average(self.ema.generator, self.online.generator, settings.ema_decay(step))

                done, stop = step + 1, figures.pop("stop")
                self.config |= {"stage": stage.name, "step": done}
                figures["seconds"], clock = time.perf_counter() - clock, time.perf_counter()
                scores = stage.name == "posttrain" and self._scores_at(done)
                if figures.get("unconverged") and not warned:
                    warn("Some transport problems did not converge; see `unconverged` in metrics.jsonl.")
                    warned = True
                if self.leads:
                    self.tracker.log(stage.name, done, figures)
                    if keep := recipe.keep_every and done % recipe.keep_every == 0:
                        self.kept.append([stage.name, done])
                    if stop or keep or scores or done == settings.steps or not done % recipe.checkpoint_every:
                        self._save(stage, optimiser)
                    if done == settings.steps or done % recipe.sample_every == 0:
                        self._show()
                if scores:
                    self._score()
                advance(1, f"{headline(figures)} {figures[headline(figures)]:.4g}")
                if stop:
                    raise Interrupted(signals)
            if distributed.least(-len(signals), stage.device):  # One came during the last save.
                raise Interrupted(signals)

    def _scores_at(self, done: int) -> bool:
        every = self.recipe.evaluate.every
        return every is not None and (done % every == 0 or done == self.recipe.posttrain.steps)

    def _score(self) -> None:
        assert self.scorer
        result = self.scorer.score_model(self.models[self.recipe.weights], [0])
        say(f"Update {result['step']:,}: " + ", ".join(f"{k} {v:.4g}" for k, v in result["metrics"].items()))
        if self.leads:
            self.tracker.log_scores(result)

    def _gather(self, sums: dict[str, Tensor], norm: Tensor, signals: list[int]) -> dict[str, float]:
        """The update's figures over all processes, and whether any was asked to stop, in one exchange."""
        sums = {**sums, "grad_norm": norm, "stop": norm.new_full((), len(signals))}
        values = distributed.total(torch.stack(list(sums.values()))) / distributed.world_size()
        return dict(zip(sums, values.tolist(), strict=True))

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.config, {which: m.generator.state_dict() for which, m in self.models.items()})

    def _save(self, stage: Stage, optimiser: Optimiser) -> None:
        snapshot = self._snapshot()
        state = {"optimiser": optimiser.state_dict(), "stage": stage.state(), "kept": self.kept}
        tree = {"config": self.config, **snapshot.weights, **state}
        self.folder.save(stage.name, self.config["step"], tree)
        snapshot.save(self.folder.path / "model")

    def _show(self) -> None:
        self.task.preview(self.models[self.recipe.weights], self.picture())
        self.tracker.plot()


def _accumulate(stage: Stage, fetched: Any, step: int) -> dict[str, Tensor]:
    """A process that trains alone answers a full GPU by trying again with smaller micro-batches."""
    state = stage.state()
    while True:
        try:
            with tf32(stage.recipe.precision != "fp32"):
                return stage.accumulate(fetched, step)
        except torch.OutOfMemoryError:
            if stage.micro_batch == 1 or distributed.world_size() > 1:
                raise UserError(
                    f"The device ran out of memory with {stage.name}.micro_batch = {stage.micro_batch}. "
                    "Set that lower, or use a smaller model or fewer samples a group."
                ) from None
        stage.micro_batch //= 2
        stage.model.generator.zero_grad()
        stage.restore(state)
        warn(f"Out of memory. Going on with micro-batches of at most {stage.micro_batch}.")
