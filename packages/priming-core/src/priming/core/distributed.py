"""Work shared among the processes that torchrun starts. Alone, every function here does the obvious."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from priming.core.errors import UserError


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def share(count: int) -> range:
    """This process's rows of a global batch. Shares differ in size by at most one."""
    return range(count * rank() // world_size(), count * (rank() + 1) // world_size())


def total(x: Tensor) -> Tensor:
    """The sum over processes.

    The gradient is multiplied by their number, so that DDP's mean over processes is the sum's own gradient.
    """
    if world_size() == 1:
        return x
    summed = x.detach().clone()
    dist.all_reduce(summed)
    return summed + world_size() * (x - x.detach()) if x.requires_grad else summed


def least(value: int, device: torch.device) -> int:
    """The smallest of the processes' values."""
    if world_size() == 1:
        return value
    values = torch.tensor(value, device=device)
    dist.all_reduce(values, dist.ReduceOp.MIN)
    return int(values)


def under_torchrun() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def pick_device(name: str = "auto") -> torch.device:
    """This process's GPU if there is one, and otherwise the CPU."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"This needs {index + 1} or more CUDA devices, and {count} are visible.")
    return torch.device("cuda", index)


def visible(device: torch.device) -> int:
    """How many processes this machine runs by default."""
    return torch.cuda.device_count() if device.type == "cuda" else 1


def check_visible(device: torch.device, processes: int) -> None:
    if device.type == "cuda" and processes > visible(device):
        raise UserError(f"--processes {processes} is more than the visible GPUs.")


@contextmanager
def explained_failures() -> Iterator[None]:
    """Running out of memory and losing another process are not bugs, so they need no traceback."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        detail = str(error).partition("\n")[0] or type(error).__name__
        # PyTorch has no types for the errors of its CPU allocator and of Gloo.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in detail:
            raise UserError(
                "This job ran out of memory. Free some, or use a lower micro_batch or a smaller model. "
                f"Training resumes from its newest checkpoint.\n{detail}"
            ) from None
        if isinstance(error, dist.DistError) or "gloo/transport" in detail.replace("\\", "/"):
            raise UserError(
                f"Process {os.environ.get('RANK', 0)} cannot reach the job's other processes. If one has "
                f"stopped, its output says why. Training resumes from its newest checkpoint.\n{detail}"
            ) from None
        raise


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join torchrun's other processes, if there are any and the caller has not done so."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with explained_failures():
        if not under_torchrun() or dist.is_initialized():
            yield
            return
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        yield
    # Not after an error: the others may be waiting in a collective, and NCCL would wait for them in turn.
    dist.destroy_process_group()


def launch(processes: int, arguments: list[str]) -> int:
    """Run a `priming` command line under torchrun on this machine, and return its exit status."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // processes)))
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}", "--no-python"]
    try:
        run.run(run.parse_args([*options, "--", sys.executable, "-m", "priming.core", *arguments]))
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        for number, failure in error.failures.items():
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:  # That is torchrun's own.
                hint = ", which is also how the system ends one when memory runs out"
                raise UserError(
                    f"Process {number} was killed by {failure.signal_name()}"
                    f"{hint * (failure.signal_name() == 'SIGKILL')}. "
                    "Training resumes from its newest checkpoint."
                ) from None
        return 1  # The process that failed has said why.
    return 0
