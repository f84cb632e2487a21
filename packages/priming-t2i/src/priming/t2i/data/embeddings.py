"""The text embeddings of a data set's captions, computed once and mapped into memory."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from priming.core.console import progress
from priming.core.errors import UserError
from priming.core.precision import autocast
from priming.core.storage import atomic
from priming.t2i.data.pairs import digest
from priming.t2i.text import TextEncoder, TextSettings

BATCH = 64


class Embeddings:
    """One file of fp16 rows `[tokens, width]`, caption after caption, without padding.

    `lengths` are the captions' numbers of tokens.
    """

    def __init__(
        self,
        settings: TextSettings,
        captions: Sequence[str],
        lengths: np.ndarray,
        cache: Path,
        device: torch.device,
        bf16: bool,
    ) -> None:
        self.lengths, self.starts = lengths, np.cumsum(lengths) - lengths
        shape = (int(lengths.sum()), settings.features)
        identity = f"{settings.model_dump_json()} {bf16}".encode()
        file = cache / "text-v1" / digest(identity, lengths, *(c.encode() + b"\0" for c in captions))
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(f"{file}.lock"):
            if not file.exists() or file.stat().st_size != 2 * shape[0] * shape[1]:
                _check_room(file.parent, 2 * shape[0] * shape[1])
                _write(file, TextEncoder(settings), captions, device, bf16)
        self.rows = np.memmap(file, np.float16, "r", shape=shape)

    def of(self, captions: np.ndarray) -> tuple[Tensor, Tensor]:
        """`text [n, longest, width]` and its mask, for captions by number."""
        lengths = self.lengths[captions, None]
        places = np.arange(lengths.max())
        text = self.rows[self.starts[captions, None] + np.minimum(places, lengths - 1)]
        return torch.from_numpy(text), torch.from_numpy(places < lengths)


def _check_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"The text embeddings need {needed / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f} GB free. "
            "Put them elsewhere with --set data.cache=FOLDER, or do without with --set data.text_cache=0."
        )


def _write(
    file: Path, encoder: TextEncoder, captions: Sequence[str], device: torch.device, bf16: bool
) -> None:
    with (
        atomic(file) as temporary,
        temporary.open("wb") as out,
        progress("Encoding captions", len(captions)) as advance,
    ):
        for start in range(0, len(captions), BATCH):
            tokens, mask = (x.to(device) for x in encoder.tokenise(captions[start : start + BATCH]))
            with autocast(device, bf16):
                out.write(encoder(tokens, mask)[mask].half().cpu().numpy().data)
            advance(len(tokens))
    del encoder.network
    torch.cuda.empty_cache()  # This may be the launcher, whose workers need the GPU next.
