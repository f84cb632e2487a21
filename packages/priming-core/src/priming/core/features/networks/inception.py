"""The Inception network of FID, with gradients. Its blocks and TensorFlow's resize are torch-fidelity's."""

from pathlib import Path

from torch import Tensor, nn

from priming.core.downloads import Download
from priming.core.features.networks.base import Network, Normalise
from priming.core.storage import load_foreign


class Inception(Network):
    """Gives the 2,048 pooled features. `fc` is kept for the Inception Score."""

    label = "inception"
    download = Download(
        "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0",
        "weights-inception-2015-12-05-6726825d.pth",
        96_000_000,
        sha256="6726825d",
    )

    def __init__(self, size: int | None = None) -> None:
        from torch_fidelity import feature_extractor_inceptionv3 as fidelity

        super().__init__()
        self.size, self.normalise = size or 299, Normalise([0.5], [0.5])
        self.resize = fidelity.interpolate_bilinear_2d_like_tensorflow1x
        stem = {
            "Conv2d_1a_3x3": fidelity.BasicConv2d(3, 32, kernel_size=3, stride=2),
            "Conv2d_2a_3x3": fidelity.BasicConv2d(32, 32, kernel_size=3),
            "Conv2d_2b_3x3": fidelity.BasicConv2d(32, 64, kernel_size=3, padding=1),
            "pool1": nn.MaxPool2d(3, 2),
            "Conv2d_3b_1x1": fidelity.BasicConv2d(64, 80, kernel_size=1),
            "Conv2d_4a_3x3": fidelity.BasicConv2d(80, 192, kernel_size=3),
            "pool2": nn.MaxPool2d(3, 2),
        }
        mixed = [
            *(fidelity.InceptionA(inputs, pooled) for inputs, pooled in [(192, 32), (256, 64), (288, 64)]),
            fidelity.InceptionB(288),
            *(fidelity.InceptionC(768, inner) for inner in (128, 160, 160, 192)),
            *(fidelity.InceptionD(768), fidelity.InceptionE_1(1280), fidelity.InceptionE_2(2048)),
        ]
        names = [f"Mixed_{n}{c}" for n, letters in {5: "bcd", 6: "abcde", 7: "abc"}.items() for c in letters]
        self.layers = nn.ModuleDict(stem | dict(zip(names, mixed, strict=True)))
        self.fc = nn.Linear(2048, 1008)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        x = self.normalise(self.resize(images.float(), size=(self.size, self.size), align_corners=False))
        for layer in self.layers.values():
            x = layer(x)
        return {"pooled": x.float().mean((2, 3))}

    def read(self, file: Path) -> None:
        weights = load_foreign(file)
        self.load_state_dict({k if k.startswith("fc.") else f"layers.{k}": x for k, x in weights.items()})

    def randomise(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Conv2d):  # With PyTorch's default, the signal dies out on the way.
                nn.init.kaiming_normal_(module.weight)
