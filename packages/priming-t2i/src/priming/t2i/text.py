"""From captions to tokens, and from tokens to what the generator reads."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, field_validator, model_validator
from torch import Tensor, nn

from priming.core.console import warn
from priming.core.downloads import Download
from priming.core.errors import UserError
from priming.core.local_folders import LOCAL, find_folder, name_folder
from priming.core.settings import Settings
from priming.t2i.pretrained import load_whole, loading
from priming.t2i.tables import check_length

BYTES = "bytes"
"""No network: a one-hot vector for each byte of UTF-8, and one for the end."""
ROLE = "text encoder"
FILES = ("*.json", "*.model", "*.safetensors", "*.bin")


class Flan(NamedTuple):
    """Enough of a FLAN-T5 to plan a run without downloading it."""

    d_model: int
    d_ff: int
    num_layers: int
    num_heads: int
    file_bytes: int


FLAN = {
    "google/flan-t5-small": Flan(512, 1024, 8, 6, 308_000_000),
    "google/flan-t5-base": Flan(768, 2048, 12, 12, 990_000_000),
    "google/flan-t5-large": Flan(1024, 2816, 24, 16, 3_133_000_000),
}


class TextSettings(Settings):
    name: str
    """A text encoder of transformers, as a hub id or a folder, or `"bytes"`."""
    length: int = Field(default=256, ge=2)
    """Tokens that every caption is cut or padded to, with the end token."""
    width: PositiveInt | None = None
    """Of the encoder's output. It is known for `"bytes"` and FLAN-T5 small, base and large."""

    @field_validator("name")
    @classmethod
    def _name_a_folder_by_its_content(cls, name: str) -> str:
        folder = Path(name).expanduser()
        return name_folder(folder.resolve(), FILES) if name not in ("", BYTES) and folder.is_dir() else name

    @property
    def source(self) -> str:
        """What transformers loads."""
        if not self.name.startswith(LOCAL):
            return self.name
        if folder := find_folder(self.name, FILES):
            return str(folder)
        raise UserError(
            f"The text encoder {self.name} came from a folder that is not here, or has moved or changed. "
            f"Name it once: priming t2i plan --set model.text.width={self.width} --set model.text.name=FOLDER"
        )

    @model_validator(mode="after")
    def _width_is_known(self) -> Self:
        if not self.features:
            raise ValueError(
                f"set width to that of the output of {self.name}, or use one of {', '.join(FLAN)}"
            )
        return self

    @property
    def features(self) -> int:
        return self.width or {BYTES: 257, **{name: f.d_model for name, f in FLAN.items()}}.get(self.name, 0)

    @property
    def download(self) -> Download | None:
        flan = FLAN.get(self.name)
        return Download(self.name, "model.safetensors", flan.file_bytes) if flan else None


class Tokeniser:
    """Several threads may use it at once, as nothing here sets the library's own padding or truncation."""

    def __init__(self, settings: TextSettings) -> None:
        self.settings = settings

    @cached_property
    def vocabulary(self) -> Any:
        from transformers import AutoTokenizer

        with loading(ROLE, source := self.settings.source):
            return AutoTokenizer.from_pretrained(source, trust_remote_code=False)

    def whole(self, captions: Sequence[str]) -> list[list[int]]:
        """Each caption's tokens, of which the last is the end token."""
        for caption in captions:
            check_length(caption, f"The text that starts {caption[:40]!r}")
        if self.settings.name == BYTES:
            return [[*caption.encode(), 256] for caption in captions]
        return self.vocabulary(list(captions), verbose=False)["input_ids"]

    def __call__(self, captions: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Tokens and their mask `[n, longest]`. A caption that is cut keeps its end token."""
        length = self.settings.length
        rows = [torch.tensor(ids[:-1][: length - 1] + ids[-1:]) for ids in self.whole(captions)]
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        return tokens.clamp(min=0), tokens >= 0

    def survey(self, captions: Sequence[str], what: str, advice: bool = False) -> np.ndarray:
        """Count aloud the captions that the encoder will not see whole. Returns their lengths once cut."""
        s, lengths, unreadable = self.settings, [], []
        unknown = None if s.name == BYTES else self.vocabulary.unk_token_id
        for start in range(0, len(captions), 1024):
            some = captions[start : start + 1024]
            for caption, ids in zip(some, self.whole(some), strict=True):
                lengths.append(len(ids))
                unreadable += [caption] * (unknown in ids)
        if cut := sum(length > s.length for length in lengths):
            warn(
                f"{cut:,} of {len(captions):,} {what} are cut to {s.length} tokens; the longest has "
                f"{max(lengths):,}." + " model.text.length sets the limit." * advice
            )
        if unreadable:
            warn(
                f"{len(unreadable):,} of {len(captions):,} {what} have letters that {s.name} does not know, "
                f"such as {unreadable[0][:60]!r}."
                + f' model.text.name = "{BYTES}" reads any script.'
                * advice
            )
        return np.minimum(lengths, s.length)


class TextEncoder(nn.Module):
    """Frozen, and loaded when it is first used."""

    def __init__(self, settings: TextSettings) -> None:
        super().__init__()
        self.settings, self.tokenise = settings, Tokeniser(settings)
        self.network: Any = None
        if torch.get_default_device().type == "meta" and settings.name != BYTES:
            self.network = outline(settings.source)

    @torch.no_grad()
    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """`[n, tokens, width]`. What comes back where the mask is 0 has no meaning."""
        s = self.settings
        if s.name == BYTES:
            return (tokens[..., None] == torch.arange(s.features, device=tokens.device)).float()
        if self.network is None:
            from transformers import AutoModelForTextEncoding

            self.network = load_whole(AutoModelForTextEncoding, ROLE, s.source).to(tokens.device)
        # A dropped caption has an empty mask, and attention needs something to attend to.
        visible = None if tokens.is_meta else F.pad(mask[:, 1:].long(), (1, 0), value=1)
        text = self.network(input_ids=tokens, attention_mask=visible).last_hidden_state
        if text.shape[-1] != s.features:
            raise UserError(
                f"{s.name} gives {text.shape[-1]} features, and model.text.width is {s.features}."
            )
        return text.float()


def outline(name: str) -> nn.Module:
    """The network with no trained weights, and with no download."""
    from transformers import AutoConfig, AutoModelForTextEncoding, T5Config

    with loading(ROLE, name):
        if name in FLAN:
            sizes: dict[str, Any] = dict(zip(Flan._fields[:4], FLAN[name], strict=False))
            config = T5Config(**sizes, feed_forward_proj="gated-gelu")
        else:
            config = AutoConfig.from_pretrained(name, local_files_only=True, trust_remote_code=False)
        return AutoModelForTextEncoding.from_config(config).requires_grad_(False).eval()
