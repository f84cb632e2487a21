"""Files that come from the network: what they are, and fetching them once."""

import re
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from platformdirs import user_cache_path

from priming.core.console import say
from priming.core.errors import UserError


class Download(NamedTuple):
    """`file` in the Hugging Face repository `source`, or under the web address `source`.

    `size` is in bytes, if known. `sha256` is the start of a web file's hash.
    """

    source: str
    file: str
    size: int | None = None
    revision: str | None = None
    gated: bool = False
    sha256: str | None = None

    @property
    def name(self) -> str:
        return f"{self.source}/{self.file}"

    def cached(self) -> Path | None:
        """The local copy, if there is one. This never uses the network."""
        if "://" in self.source:
            return self._target() if self._target().is_file() else None
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.source, self.file, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def fetch(self, advice: str = "") -> Path:
        """The local copy, downloaded if need be. `advice` says how the user can do without the download."""
        if (self.revision or "://" in self.source) and (path := self.cached()):
            return path
        if not self.cached():
            say(f"Downloading {self.name}" + (f" ({self.size / 1e6:,.0f} MB)" if self.size else ""))
        try:
            return self._from_web() if "://" in self.source else self._from_hub()
        except Exception as error:  # The hub, the network and the hash check share no base class.
            problem = str(error).strip().partition("\n")[0]
            raise UserError(f"Cannot download {self.name}: {problem}\n{self._remedy()} {advice}") from error

    def _remedy(self) -> str:
        if "://" in self.source:
            return f"Check the network, or put the file at {self._target()}."
        return (
            f"If it is gated or private, ask for access at https://huggingface.co/{self.source} and run "
            "`hf auth login`. For an offline machine, copy the Hugging Face cache from another."
        )

    def _from_hub(self) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.source, self.file, revision=self.revision))

    def _from_web(self) -> Path:
        from torch.hub import download_url_to_file

        target = self._target()
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"):
            if not target.is_file():
                download_url_to_file(self.name, str(target), self.sha256, progress=False)
        return target

    def _target(self) -> Path:
        return user_cache_path("priming") / "downloads" / self.file


def locate_model(source: str | Path) -> Path:
    """A local path as it is. `hf:OWNER/NAME[@REVISION][/FILE]` is fetched from the Hugging Face Hub.

    The prefix may be left out, unless OWNER is a folder here: a mistyped path is not sent to the hub.
    """
    path = Path(source).expanduser()
    hub = re.fullmatch(r"(hf:/*)?((\w[\w.-]*)/\w[\w.-]*)(?:@([\w.-]+))?(?:/(.+))?", path.as_posix())
    if path.exists() or not hub or (not hub[1] and (hub[3] in ("runs", "samples") or Path(hub[3]).exists())):
        return path
    repository, revision, file = hub[2], hub[4], hub[5]
    advice = f"There is no {source} on this machine either."
    if file:
        return Download(repository, file, revision=revision).fetch(advice)
    folder = Download(repository, "config.json", revision=revision).fetch(advice).parent
    from huggingface_hub import snapshot_download

    weights = [f"{name}.safetensors" for name in ("model", "ema", "online")]
    return Path(snapshot_download(repository, revision=folder.name, allow_patterns=weights))
