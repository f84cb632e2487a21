"""How many samples fit in one pass."""

import os
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from torch import Tensor

CPU_ACTIVATIONS = 2**32
"""A CPU gains nothing from larger passes, and shares its memory with the user's other work."""
GPU_SHARE = 0.8
"""Of the free memory, that the activations kept for the backward pass may take."""


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still take."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    free = psutil.virtual_memory().available
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdecimal():
        free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return max(free, 0) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def activation_bytes(forward: Callable[[int], object]) -> int:
    """What each further sample of `forward(samples)` keeps for the backward pass."""

    def kept(samples: int) -> int:
        storages = {}

        def note(tensor: Tensor) -> None:
            storages[id(tensor.untyped_storage())] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
            forward(samples)
        return sum(storage.nbytes() for storage in storages.values())

    return max(kept(3) - kept(2), 1)


def samples_that_fit(each: int, free: int, device: torch.device) -> int:
    """At least 1. A margin is left for the backward pass."""
    budget = min(0.6 * free, CPU_ACTIVATIONS) if device.type == "cpu" else GPU_SHARE * free
    return max(1, int(budget) // each)


def even_parts(count: int, limit: int) -> list[slice]:
    """Cut `count` rows into the fewest parts of at most `limit`, as equal as they can be."""
    parts = -(-count // limit)
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]
