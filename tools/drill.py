"""Puts training through faults (docs/faults.md), and prints a line of JSON for each kind. Linux only.

Every job is the real command line in a child of this process, which has done the slow imports once.
"""

import importlib
import json
import mmap
import os
import random
import resource
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from PIL import Image

from priming.core import cli
from priming.core.data import image_cache
from priming.core.errors import UserError
from priming.core.features.encoders import Encoder
from priming.core.snapshot import Snapshot
from priming.core.storage import load_tree
from priming.core.train import loop, run_folder
from priming.core.train.posttrain import Posttrain
from priming.core.train.pretrain import Pretrain

PHASES = ("other", "cache", "save", "stage 1", "stage 2")
AIMS = ("cache", "cache", "stage 1", "save", "stage 1", "save", "stage 2", "save", "stage 2", "other")
"""The phases that one run's kills aim at, in turn."""
MISSED = {"cache": "stage 1", "stage 1": "stage 2"}
"""A kill waits no longer for its phase once this one has begun."""
LATE_IMPORTS = ("timm", "torch._dynamo", "matplotlib.figure", "matplotlib.backends.backend_agg")
PATIENCE = 120
"""A job that takes more seconds than this hangs."""
ROUNDING = 2e-4
"""Several processes sum in another order than one."""
LOOPBACK = "127.0.0.1"

Figures = dict[str, Any]


class Failed(Exception):
    """Training did not come through a fault as it should."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Failed(message)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Calls of `owner.name` go to `around(the original, ...)`."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: around(original, *arguments, **options))


class Job:
    """A command in a forked child, which tells its phase and its last finished checkpoint."""

    def __init__(self, arguments: list[str], prepare: Callable[[], object] | None = None) -> None:
        self.told = np.frombuffer(mmap.mmap(-1, 24), np.int64)  # Phase; a checkpoint's stage and step.
        self.status: int | None = None
        self.began = time.monotonic()
        read, write = os.pipe()  # A limit on the size of files would also cut off a log.
        self.pid = os.fork()
        if not self.pid:
            self._child(arguments, prepare, write)
        os.close(write)
        self.output = ""
        self.reader = threading.Thread(target=self._read, args=(read,), daemon=True)
        self.reader.start()

    def _child(self, arguments: list[str], prepare: Callable[[], object] | None, output: int) -> None:
        status = 1
        try:
            os.dup2(output, 1)
            os.dup2(output, 2)
            self._instrument()
            if prepare:
                prepare()
            sys.argv = ["priming", *arguments]
            cli.main()
        except SystemExit as exit_:
            status = int(exit_.code or 0)
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stderr.flush()
            os._exit(status)

    def _instrument(self) -> None:
        def during(phase: str, call: Callable[..., Any], *arguments: Any) -> Any:
            before, self.told[0] = self.told[0], PHASES.index(phase)
            try:
                return call(*arguments)
            finally:
                self.told[0] = before

        def stage(call: Callable[..., None], trainer: Any, stage: Any, checkpoint: Any) -> None:
            during("stage 1" if stage.name == "pretrain" else "stage 2", call, trainer, stage, checkpoint)

        def saved(call: Callable[..., None], path: Path, tree: dict[str, Any]) -> None:
            call(path, tree)
            self.told[1:] = tree["config"]["stage"] == "posttrain", tree["config"]["step"]

        wrap(image_cache, "_append", partial(during, "cache"))
        wrap(loop.Trainer, "_save", partial(during, "save"))
        wrap(loop.Trainer, "_show", partial(during, "other"))
        wrap(loop.Trainer, "_run_stage", stage)
        wrap(run_folder, "save_tree", saved)

    def _read(self, descriptor: int) -> None:
        with os.fdopen(descriptor, errors="replace") as pipe:
            self.output = pipe.read()

    @property
    def phase(self) -> str:
        return PHASES[self.told[0]]

    def running(self) -> bool:
        if self.status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self.status = os.waitstatus_to_exitcode(status)
            elif time.monotonic() - self.began > PATIENCE:
                self.kill()
                raise Failed(f"A job hangs:\n{self.output}")
        return self.status is None

    def children(self) -> list[int]:
        files = Path(f"/proc/{self.pid}/task").glob("*/children")
        return sorted(int(pid) for file in files for pid in file.read_text().split())

    def watch(self, until: Callable[[Counter[str]], object] = lambda spent: False) -> Counter[str]:
        """Wait for the end or a condition. It gets, and this returns, the seconds spent in each phase."""
        spent: Counter[str] = Counter()
        clock = time.monotonic()
        while self.running() and not until(spent):
            time.sleep(0.001)
            before, clock = clock, time.monotonic()
            spent[self.phase] += clock - before
        if self.status is not None:
            self.reader.join(10)
        return spent

    def kill(self) -> None:
        if self.status is None:
            for pid in [*self.children(), self.pid]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.reader.join(10)

    def succeeds(self) -> None:
        self.watch()
        require(self.status == 0 and "Traceback" not in self.output, f"Status {self.status}:\n{self.output}")

    def refuses(self, *words: str) -> None:
        self.watch()
        error = self.output.partition("Error: ")[2]
        clear = self.status == 1 and "Traceback" not in self.output and all(word in error for word in words)
        require(clear, f"No clear error with {words}. Status {self.status}:\n{self.output}")


class Drill:
    def __init__(self, root: Path, seed: int, quick: bool, kills: int) -> None:
        self.root, self.quick, self.kill_count = root, quick, kills
        self.random, self.numbers = random.Random(seed), count()
        self.jobs: list[Job] = []
        self.steps = (6, 4) if quick else (20, 10)
        pixels = np.random.default_rng(seed)
        for index in range(200 if quick else 2500):  # The cache commits after each 1,024.
            (folder := root / "images" / f"class-{index % 4}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.integers(0, 256, (20, 24, 3), np.uint8)).save(folder / f"{index}.png")
        self.whole = self.new_run()
        job = self.start(self.whole)
        self.seconds = job.watch()
        job.succeeds()

    def new_run(self) -> Path:
        """With a cache of its own beside it."""
        return self.root / str(next(self.numbers)) / "run"

    def command(self, run: Path, *settings: str) -> list[str]:
        common = ["device=cpu", "checkpoint_every=2", f"data.cache={run.parent / 'cache'}"]
        common += [f"pretrain.steps={self.steps[0]}", f"posttrain.steps={self.steps[1]}"]
        options = ["--recipe=tiny", f"--data={self.root / 'images'}", f"--out={run}"]
        return ["imagenet", "train", *options, *(f"--set={setting}" for setting in (*common, *settings))]

    def start(self, run: Path, prepare: Callable[[], object] | None = None, *options: str) -> Job:
        self.jobs.append(Job([*self.command(run), *options], prepare))
        return self.jobs[-1]

    def check_nothing_lost(self, run: Path, job: Job) -> None:
        """Checkpoints are whole and finite, the last that `job` finished is there, and the model loads."""
        found = run_folder.RunFolder(run).checkpoints()
        for path in found.values():
            require(all(x.isfinite().all() for x in load_tree(path)["online"].values()), f"{path} has NaN.")
        finished = tuple(job.told[1:].tolist())
        require(max(found, default=(0, 0)) >= finished, f"The checkpoint {finished} is lost.")
        if (run / "model/config.json").exists():
            Snapshot.load(run, "imagenet")

    def check_result(self, run: Path, tolerance: float = 0) -> float:
        """The largest difference from the undisturbed run's weights."""
        got, want = (Snapshot.load(each, "imagenet").weights for each in (run, self.whole))
        gaps = [(got[which][name] - x).abs().max() for which in want for name, x in want[which].items()]
        difference = torch.stack(gaps).max().item()
        require(difference <= tolerance, f"The weights differ by {difference}.")
        lines = (run / "metrics.jsonl").read_text().splitlines()
        steps = [step + 1 for total in self.steps for step in range(total)]
        require([json.loads(line)["step"] for line in lines] == steps, "metrics.jsonl has the wrong lines.")
        litter = [path.name for path in run.rglob(".*") if path.name != ".lock"]
        require(not litter, f"Temporary files are left: {litter}")
        return difference

    def finish(self, run: Path, tolerance: float = 0) -> float:
        self.start(run).succeeds()
        return self.check_result(run, tolerance)

    def stops_and_resumes(self, faults: list[tuple[Callable[[], object], str]]) -> Figures:
        """One run meets each fault in turn, stops with these words, and is then left to finish."""
        run = self.new_run()
        for prepare, words in faults:
            (job := self.start(run, prepare)).refuses(words)
            self.check_nothing_lost(run, job)
        return {"errors": len(faults), "difference": self.finish(run)}

    def kills(self) -> Figures:
        landed, runs = Counter(dict.fromkeys(PHASES, 0)), 0
        while landed.total() < self.kill_count:
            run, runs = self.new_run(), runs + 1
            for aim in AIMS[: self.kill_count - landed.total()]:
                delay = self.random.uniform(0, self.seconds[aim] / (AIMS.count(aim) + 1))
                job = self.start(run)
                job.watch(partial(is_due, aim, delay))
                job.kill()
                if job.status != -signal.SIGKILL:  # It was too quick.
                    job.succeeds()
                    break
                landed[job.phase] += 1
                self.check_nothing_lost(run, job)
            self.finish(run)
        return {"kills": landed.total(), "landed": landed, "runs": runs, "difference": 0}

    def full_disk(self) -> Figures:
        """RLIMIT_FSIZE makes the system refuse a write part of the way through, as a full disk does."""
        size = min(path.stat().st_size for path in (self.whole / "checkpoints").iterdir())
        limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE)

        def during(stage: type, step: int, most: int) -> Callable[[], None]:
            return partial(at_update, stage, step, partial(limit, (most, most)))

        cache = (partial(limit, (50_000, 50_000)), str(self.root))
        checkpoint = (during(Pretrain, 3, self.random.randrange(size // 4, size)), "pretrain-00000004")
        log = (during(Posttrain, 2, 100), "File too large")
        return self.stops_and_resumes([cache, checkpoint, log])

    def cut_checkpoint(self) -> Figures:
        run = self.new_run()
        job = self.start(run, partial(at_update, Pretrain, 4, partial(signal.raise_signal, signal.SIGTERM)))
        job.watch()
        *_, older, newest = run_folder.RunFolder(run).checkpoints().values()
        os.truncate(newest, self.random.randrange(newest.stat().st_size))
        job = self.start(run, partial(at_update, Pretrain, 5, partial(signal.raise_signal, signal.SIGTERM)))
        job.watch()
        require(f"{newest} is damaged" in job.output, f"No warning:\n{job.output}")
        require(older.exists(), "The next save kept the damaged checkpoint in place of the whole one.")
        return {"difference": self.finish(run)}

    def two_jobs(self) -> Figures:
        """They start together, on one empty cache. The winner waits for the other to give up."""
        run, gate = self.new_run(), mmap.mmap(-1, 1)

        def wait() -> None:
            while not gate[0]:
                time.sleep(0.01)

        jobs = [self.start(run, partial(at_update, Pretrain, 3, wait)) for _ in range(2)]
        jobs[0].watch(lambda _: not jobs[1].running())
        loser, winner = sorted(jobs, key=Job.running)
        gate[0] = 1
        loser.refuses("Another job")
        winner.succeeds()
        return {"difference": self.check_result(run)}

    def non_finite(self) -> Figures:
        def batch(value: float) -> None:
            def poison(call: Callable[..., Any], *arguments: Any) -> Any:
                found = call(*arguments)
                return found._replace(data=found.data * value)

            wrap(Pretrain, "on_device", poison)

        def features(value: float) -> None:
            wrap(Encoder, "forward", lambda call, *xs: {k: x * value for k, x in call(*xs).items()})

        values = [torch.nan] if self.quick else [torch.nan, torch.inf]
        faults = [partial(at_update, Pretrain, 3, partial(batch, value)) for value in values]
        faults += [] if self.quick else [partial(features, value) for value in values]  # Calibration too.
        faults += [partial(at_update, Posttrain, 3, partial(features, value)) for value in values]
        return self.stops_and_resumes([(fault, "finite") for fault in faults])

    def out_of_memory(self) -> Figures:
        """PyTorch and NumPy are asked for more than any machine has. A GPU's error is raised by hand."""

        def gpu() -> None:
            raise torch.OutOfMemoryError("CUDA out of memory.")

        faults = [
            partial(at_update, Pretrain, 3, partial(torch.empty, 2**58)),
            partial(at_update, Pretrain, 5, partial(np.empty, 2**58)),
            partial(wrap, Posttrain, "set_up", lambda *_: gpu()),
            partial(at_update, Posttrain, 3, gpu),
        ]
        return self.stops_and_resumes([(fault, "out of memory") for fault in faults])

    def rank_dies(self) -> Figures:
        """With no launcher to stop it, as on another node, the other rank must notice by itself."""
        run, slowest = self.new_run(), 0.0

        def join(rank: int, port: int, dies: tuple[type, int] | None) -> None:
            os.environ.update(MASTER_ADDR=LOOPBACK, MASTER_PORT=str(port), WORLD_SIZE="2")
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            if dies:
                at_update(*dies, partial(signal.raise_signal, signal.SIGKILL))

        for victim, moment in [(1, (Pretrain, 3)), (0, (Posttrain, 3))]:
            port = free_port()
            jobs = [self.start(run, partial(join, r, port, moment if r == victim else None)) for r in (0, 1)]
            jobs[victim].watch()
            require(jobs[victim].status == -signal.SIGKILL, jobs[victim].output)
            slowest = max(slowest, jobs[1 - victim].watch().total())
            jobs[1 - victim].refuses("process")
            self.check_nothing_lost(run, jobs[0])
        return {"seconds_to_stop": round(slowest, 2), "difference": self.finish(run, ROUNDING)}

    def worker_dies(self) -> Figures:
        """One of `--processes 2`."""
        run = self.new_run()
        job = self.start(run, None, "--processes=2")
        job.watch(lambda _: (run / "model/config.json").exists())
        require(job.running(), job.output)
        job.told[1:] = max(run_folder.RunFolder(run).checkpoints())
        os.kill(job.children()[-1], signal.SIGKILL)
        seconds = job.watch().total()
        job.refuses()
        require("SIGKILL" in job.output.partition("Error: ")[2], f"The cause is not named:\n{job.output}")
        self.check_nothing_lost(run, job)
        return {"seconds_to_stop": round(seconds, 2), "difference": self.finish(run, ROUNDING)}

    def two_nodes(self) -> Figures:
        run, port = self.new_run(), free_port()

        def node(rank: int) -> None:
            from torch.distributed.run import main

            options = ["--nnodes=2", "--nproc-per-node=1", f"--node-rank={rank}", f"--local-addr={LOOPBACK}"]
            options += [f"--master-addr={LOOPBACK}", f"--master-port={port}"]
            main([*options, "-m", "priming.core", *self.command(run)])
            sys.exit(0)

        for job in [self.start(run, partial(node, rank)) for rank in (0, 1)]:
            job.succeeds()
        return {"difference": self.check_result(run, ROUNDING)}


QUICK = ("kills", "full_disk", "cut_checkpoint", "non_finite", "out_of_memory", "rank_dies")
FAULTS = (*QUICK, "two_jobs", "worker_dies", "two_nodes")


def at_update(stage: type, step: int, action: Callable[[], object]) -> None:
    """Do something as the update after `step` finished ones begins."""

    def accumulate(call: Callable[..., Any], self: Any, fetched: Any, at: int) -> Any:
        if at == step:
            action()
        return call(self, fetched, at)

    wrap(stage, "accumulate", accumulate)


def is_due(aim: str, delay: float, spent: Counter[str]) -> bool:
    return spent[aim] > delay or MISSED.get(aim) in spent


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def main(
    fault: Annotated[list[str] | None, typer.Option(help=f"Only these, of: {', '.join(FAULTS)}.")] = None,
    kills: Annotated[int | None, typer.Option(min=1, help="100, or 8 with --quick.")] = None,
    seed: int = 0,
    quick: Annotated[bool, typer.Option(help="Shorter runs, and fewer faults.")] = False,
) -> None:
    """Each fault must end in the undisturbed run's weights or a clear error, and lose no checkpoint."""
    if unknown := set(fault or ()) - set(FAULTS):
        raise typer.BadParameter(f"There is no fault {min(unknown)}. Choose from {', '.join(FAULTS)}.")
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    for name in ("priming.imagenet.task", *LATE_IMPORTS):
        importlib.import_module(name)
    cli.build_app()
    root, failed = Path(tempfile.mkdtemp(prefix="drill-")), False
    try:
        drill = Drill(root, seed, quick, kills or (8 if quick else 100))
        for name in fault or (QUICK if quick else FAULTS):
            began = time.monotonic()
            try:
                figures = {"passed": True, **getattr(drill, name)()}
            except (Failed, UserError) as error:
                figures, failed = {"passed": False}, True
                print(f"{name}: {error}", file=sys.stderr, flush=True)
            finally:
                while drill.jobs:
                    drill.jobs.pop().kill()
            seconds = round(time.monotonic() - began, 1)
            print(json.dumps({"fault": name, **figures, "seconds": seconds}), flush=True)
    finally:
        shutil.rmtree(root)
    raise typer.Exit(failed)


if __name__ == "__main__":
    typer.run(main)
