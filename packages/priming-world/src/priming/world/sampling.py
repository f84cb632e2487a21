"""The `sample` command's folder: truth above prediction, as videos and as strips."""

import re
from collections.abc import Iterable
from pathlib import Path

import av
import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from priming.core.console import progress, say
from priming.core.errors import UserError
from priming.core.pictures import save_grid, to_bytes
from priming.core.sampling import RECORD, claim_folder
from priming.core.storage import atomic, checksum
from priming.world.model import WorldModel
from priming.world.rollout import Rollouts
from priming.world.task import WorldTask

STRIP = 12
"""The most frames in a strip. They are spread evenly over the episode."""
SHEET = 6
RATE = 5
SIDE = 256
"""Smaller frames are enlarged by a whole factor towards this size, or the video's colours would bleed."""
LABELS = ["truth", "model"]


def write_rollouts(
    task: WorldTask, model: WorldModel, num: int, chunk: int | None, seed: int, out: Path | None
) -> None:
    windows = task.held_out_for(model, num)
    rollouts = Rollouts(model, windows, seed, task.recipe.evaluate.chunk if chunk is None else chunk)
    record = {"model": checksum(model.generator.state_dict()), "weights": model.weights, "seed": seed}
    record |= {
        "data": windows.fingerprint,
        "episodes": [c.name for c in windows.clips],
        "chunk": rollouts.chunk,
    }
    if out and any(out.expanduser().glob("videos/*")) and not (out.expanduser() / RECORD).is_file():
        raise UserError(f"{out} already holds other videos. Nothing was changed. Use another --out.")
    out = claim_folder(out, record)
    strips: list[Tensor] = []
    with progress("Rolling out", len(windows.clips)) as advance:
        for episode, clip in enumerate(windows.clips):
            name = f"{episode:06d}-" + re.sub(r"\W+", "-", clip.name.removesuffix(".mp4"))[-48:].strip("-")
            shown = np.linspace(0, clip.length - 1, min(STRIP, clip.length)).round().tolist()
            strip = write_video(
                out / "videos" / f"{name}.mp4", rollouts.pairs(episode), task.resolution, shown
            )
            save_grid(out / "images" / f"{name}.png", strip.flatten(0, 1), len(shown), LABELS)
            if len(strips) < SHEET:
                strips.append(torch.cat([strip, strip.new_ones(2, STRIP - len(shown), *strip.shape[2:])], 1))
            advance()
    save_grid(out / "grid.png", torch.cat(strips).flatten(0, 1), STRIP, LABELS * len(strips))
    say(f"Wrote {len(windows.clips):,} rollouts of {windows.name} to {out / 'videos'} and {out / 'images'}")
    say(f"A sheet of them, from the {model.weights} weights, is {out / 'grid.png'}")


def write_video(path: Path, pairs: Iterable[Tensor], size: int, keep: list[float]) -> Tensor:
    """Write images `[2, 3, size, size]` as they come, and return those in `keep` as `[2, kept, ...]`."""
    kept, zoom = [], max(1, SIDE // size)
    width = size * zoom + size * zoom % 2  # H.264's colour planes take even sides.
    with atomic(path) as temporary, temporary.open("wb") as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", RATE, {"crf": "18"}, width=width, height=2 * width)
        assert isinstance(stream, av.VideoStream)
        for index, pair in enumerate(pairs):
            if index in keep:
                kept.append(pair.cpu())
            pixels = rearrange(to_bytes(pair), "two c h w -> (two h) w c").cpu().numpy()
            pixels = pixels.repeat(zoom, 0).repeat(zoom, 1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return torch.stack(kept, 1)
