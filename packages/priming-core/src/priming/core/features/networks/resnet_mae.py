"""The masked-autoencoder ResNet of Drifting Models, which is the paper's main encoder."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from priming.core.downloads import Download
from priming.core.errors import UserError
from priming.core.features.networks.base import Network, resize
from priming.core.storage import load_foreign

FLAX_FILE = "ema_params.msgpack"


class GroupNorm(nn.GroupNorm):
    """In as many groups as divide the channels, up to 32. Statistics are fp32, and the type is kept."""

    def __init__(self, channels: int) -> None:
        super().__init__(max(g for g in range(1, 33) if channels % g == 0), channels, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float()).to(x.dtype, memory_format=torch.channels_last)


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    """Left unset: drawing two billion numbers takes longer than reading them."""
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False, device="meta")
    return conv.to(memory_format=torch.channels_last).to_empty(device=torch.get_default_device())


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.widens = inputs != width
        self.conv1, self.gn1 = _conv(inputs, width, 3, 2 if self.widens else 1), GroupNorm(width)
        self.conv2, self.gn2 = _conv(width, width, 3), GroupNorm(width)
        if self.widens:
            self.proj_conv, self.proj_gn = _conv(inputs, width, 1, 2), GroupNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.proj_gn(self.proj_conv(x)) if self.widens else x
        return F.relu(skip + self.gn2(self.conv2(F.relu(self.gn1(self.conv1(x))))))


class ResNetMae(Network):
    """Gives the stem's map, each stage's, and that of every second block: twelve at the paper's depths."""

    label = "resnet-mae"
    download = Download(
        "Goodeat/drifting",
        f"models/mae/jax/mae_pixel_640/{FLAX_FILE}",
        10_756_285_387,
        "1a5afa9fc22c3beefe06e4689e84d3e6500b5983",
    )

    def __init__(
        self, size: int | None = None, width: int = 640, depths: Sequence[int] = (3, 4, 6, 3), fold: int = 8
    ) -> None:
        super().__init__()
        self.size, self.fold = size, fold
        self.conv1, self.gn1 = _conv(3 * fold**2, width, 3), GroupNorm(width)
        self.stages, inputs = nn.ModuleList(), width
        for stage, depth in enumerate(depths):
            wide = width * 2**stage
            self.stages.append(nn.ModuleList(Residual(wide if i else inputs, wide) for i in range(depth)))
            self.add_module(f"layer{stage + 1}_norm", GroupNorm(wide))
            inputs = wide

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        images = resize(images, self.size)
        if images.shape[-2] % self.fold or images.shape[-1] % self.fold:
            raise UserError(f"resnet-mae needs image sides that are multiples of {self.fold}. Set its size.")
        x = rearrange(2 * images - 1, "n c (h p) (w q) -> n h w (p q c)", p=self.fold, q=self.fold)
        maps = {"conv1": (x := F.relu(self.gn1(self.conv1(x.permute(0, 3, 1, 2)))))}
        for stage, blocks in enumerate(self.stages, 1):
            for number, block in enumerate(blocks.children(), 1):
                x = block(x)
                if number % 2 == 0:
                    maps[f"layer{stage}_blk{number}"] = x
            maps[f"layer{stage}"] = x = getattr(self, f"layer{stage}_norm")(x)
        return maps

    @classmethod
    def sizes_in(cls, file: Path) -> dict[str, Any]:
        if file.suffix != ".msgpack" and not file.is_dir():
            weights = load_foreign(file)
            width, inputs, _, _ = weights["encoder.conv1.weight"].shape
            blocks = Counter(name.split(".")[2] for name in weights if re.search(r"stages.*conv2", name))
            return {
                "width": width,
                "depths": [blocks[s] for s in sorted(blocks)],
                "fold": math.isqrt(inputs // 3),
            }
        metadata = (file if file.is_dir() else file.parent) / "metadata.json"
        if not metadata.is_file():
            return {}
        config = json.loads(metadata.read_bytes())["model_config"]
        return {
            "width": config["base_channels"],
            "depths": config["layers"],
            "fold": config["input_patch_size"],
        }

    def randomise(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                module.reset_parameters()

    @torch.no_grad()
    def read(self, file: Path) -> None:
        """From the Flax file or its folder, an array at a time; or from the converted state dict."""
        file = file / FLAX_FILE if file.is_dir() else file
        arrays = _flax_encoder(file) if file.suffix == ".msgpack" else load_foreign(file).items()
        unset = dict(self.named_parameters())
        for name, array in arrays:
            parameter = unset.pop(name.removeprefix("encoder."), None)
            if parameter is None or parameter.shape != array.shape:
                raise ValueError(f"its {name}, of shape {list(array.shape)}, has no place in the network")
            parameter.copy_(array)
            del array  # Or it would live on while the next is read.
        if unset:
            raise ValueError(f"it lacks {next(iter(unset))}")


def _flax_encoder(file: Path) -> Iterator[tuple[str, Tensor]]:
    """The `encoder` subtree under PyTorch's names and layouts."""
    with file.open("rb") as stream:
        unpacker = msgpack.Unpacker(stream, max_buffer_size=2**31 - 1, read_size=2**20)
        for path in _leaves(unpacker):
            if not (path := path.removeprefix(".params")).startswith(".encoder."):
                unpacker.skip()
                continue
            name = re.sub(r"stages_(\d+)\.layers_", r"stages.\1.", path[1:])
            yield re.sub(r"(kernel|scale)$", "weight", name), _flax_array(unpacker.unpack().data)


def _leaves(unpacker: Any, path: str = "") -> Iterator[str]:
    """Walk nested maps, stopping before each leaf, which the caller must read or skip."""
    try:
        entries = unpacker.read_map_header()
    except ValueError:
        yield path
        return
    for _ in range(entries):
        yield from _leaves(unpacker, f"{path}.{unpacker.unpack()}")


def _flax_array(packed: bytes) -> Tensor:
    shape, dtype, content = msgpack.unpackb(packed)
    del packed
    array = torch.from_numpy(np.frombuffer(content, dtype).reshape(shape).copy())
    return array.permute(3, 2, 0, 1) if array.ndim == 4 else array
