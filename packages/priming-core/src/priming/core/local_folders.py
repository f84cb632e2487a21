"""Frozen networks in the user's folders. A model may be shared, so it knows them by content."""

import hashlib
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from priming.core.storage import write_text

LOCAL = "local:"
"""Starts the name of a folder's network. The rest is a hash of the files that match some patterns."""


def name_folder(folder: Path, patterns: Sequence[str]) -> str:
    """The folder's name for a recipe. The user's cache notes where it is."""
    name = _name(folder, patterns)
    if _noted(name) != folder:
        _note(name).parent.mkdir(parents=True, exist_ok=True)
        with FileLock(_note(name).with_name("lock")):
            write_text(_note(name), json.dumps(str(folder)))
    return name


def find_folder(name: str, patterns: Sequence[str]) -> Path | None:
    """`None` if it was never named on this machine, or has moved or changed since."""
    folder = _noted(name)
    return folder if folder and _name(folder, patterns) == name else None


def _note(name: str) -> Path:
    return user_cache_path("priming") / "folders-v1" / Path(name.removeprefix(LOCAL)).name


def _noted(name: str) -> Path | None:
    try:
        return Path(json.loads(_note(name).read_bytes()))
    except (OSError, ValueError):
        return None


def _name(folder: Path, patterns: Sequence[str]) -> str:
    files = sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    hashes = (_hash(file, file.stat().st_size, file.stat().st_ctime_ns) for file in files)
    return LOCAL + hashlib.sha256(b"".join(hashes)).hexdigest()[:16]


@cache
def _hash(file: Path, *changes: int) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
