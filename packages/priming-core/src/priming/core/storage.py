"""Files that are either whole or absent, and that say when they are damaged."""

import json
import os
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from priming.core.errors import UserError

FORMAT_VERSION = 1
"""Of checkpoints and model folders."""


class DamagedFile(UserError):
    """A file of ours that was cut off or altered."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The system's error for a full disk names no file. This adds `path` to it."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` once it is safely on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_partial(folder: Path) -> None:
    """Delete what killed writers left in a folder that nobody is writing to."""
    for pattern in (".*.partial", ".tmp??????"):  # The second is safetensors' own temporary file.
        for path in folder.glob(pattern):
            with suppress(OSError):
                path.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def check_version(version: Any, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this Priming reads version {FORMAT_VERSION}. "
            "Upgrade Priming to open it."
        )


def save_tensors(path: Path, tensors: dict[str, Tensor], info: Any) -> None:
    """Write a safetensors file, with `info` as JSON and a checksum in its metadata."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(info)
    metadata = {"format_version": str(FORMAT_VERSION), "info": text, "crc32": checksum(tensors, text)}
    with atomic(path) as temporary:
        try:
            save_file(tensors, temporary, metadata)
        except SafetensorError as error:
            raise UserError(f"Cannot write {path}: {error}") from None


def load_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """Read what `save_tensors` wrote. Other safetensors files give `None` as their `info`."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, ValueError, RuntimeError) as error:
        raise DamagedFile(f"{path} is damaged, or is not a safetensors file ({error}).") from None
    if "info" not in metadata:
        return tensors, None
    version = metadata.get("format_version", "")
    check_version(int(version) if version.isdecimal() else None, path)
    if metadata.get("crc32") != checksum(tensors, metadata["info"]):
        raise DamagedFile(f"{path} is damaged (its checksum does not match).")
    return tensors, json.loads(metadata["info"])


def is_ours(path: Path) -> bool:
    """Whether `save_tensors` wrote this file. A damaged one counts, so that reading it says what is wrong."""
    try:
        with safe_open(path, "pt") as file:
            return "info" in (file.metadata() or {})
    except SafetensorError:
        return True


def save_tree(path: Path, tree: dict[str, Any]) -> None:
    """Write nested dicts of tensors and JSON values. Each tensor is stored under its dotted path."""
    tensors: dict[str, Tensor] = {}

    def strip(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            tensors[name[1:]] = value
            return {"$tensor": name[1:]}
        return {k: strip(v, f"{name}.{k}") for k, v in value.items()} if isinstance(value, dict) else value

    skeleton = strip(tree, "")
    save_tensors(path, tensors, skeleton)


def load_tree(path: Path) -> Any:
    tensors, skeleton = load_tensors(path)

    def fill(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return tensors[value["$tensor"]] if "$tensor" in value else {k: fill(v) for k, v in value.items()}

    return fill(skeleton)


def load_foreign(path: Path) -> Any:
    """Someone else's safetensors or `torch.save` file, mapped into memory. No code in it can run."""
    arrays = [np._core.multiarray._reconstruct, np._core.multiarray.scalar, np.ndarray, np.dtype]  # type: ignore[attr-defined]
    types = [type(np.dtype(name)) for name in ("uint32", "int64", "float32", "float64")]
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([*arrays, *types]):  # Training code saves NumPy's random state.
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise UserError(f"{path} is damaged, or holds objects that cannot be loaded safely.") from None
    except (SafetensorError, RuntimeError, EOFError, LookupError, OSError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged, or is not a file of weights ({str(error)[:80]}).") from None


def renamed(tensors: dict[str, Tensor], renames: dict[str, str]) -> dict[str, Tensor]:
    """With each pattern in turn replaced in the names."""
    for pattern, replacement in renames.items():
        tensors = {re.sub(pattern, replacement, name): x for name, x in tensors.items()}
    return tensors


def checksum(tensors: dict[str, Tensor], text: str = "") -> str:
    """The CRC-32 of `text`, then of each tensor's name and bytes in the order of the names."""
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        content = tensors[name].detach().cpu().reshape(-1).view(torch.uint8).numpy()
        crc = zlib.crc32(content.data, zlib.crc32(name.encode(), crc))
    return f"{crc:08x}"
