import re

import numpy as np
import pytest
import torch

from priming.core.corruption import FixedNoise
from priming.core.losses.reconstruction import reconstruction_loss
from priming.core.nn.patches import unpatchify
from priming.core.precision import full_precision
from priming.core.train.optimiser import Optimiser, OptimiserSettings
from priming.imagenet.generator import Architecture, Generator
from support import golden, relative_error, shared

RENAMES = {
    r"^net\.|\.linear(?=\.(weight|bias)$)": "",
    r"x_embedder\.proj1": "patch_embed",
    r"x_embedder\.proj2": "patch_widen",
    r"y_embedder\.embedding_table\.embedding": "label_embed",
    r"final_layer\.norm": "final_norm",
    r"final_layer\.linear": "final",
}


def our_name(name):
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


@pytest.fixture
def reference():
    stored = torch.load(shared("golden/imagenet/generator_pretrained.pth"), weights_only=True)
    generator = Generator(Architecture(resolution=24, patch=4, width=56, depth=2, heads=2), 10)
    generator.load_state_dict({our_name(name): x for name, x in stored["model"].items()})
    return generator


def test_golden_output(device, reference):
    vectors, _ = golden("imagenet/generator_io")
    with full_precision(device):
        output = reference.to(device)(vectors["noise"].to(device), vectors["labels"].to(device))
    assert relative_error(output, vectors["pretrained.online"]) < 2e-5


def test_golden_training_step(reference):
    vectors, config = golden("imagenet/generator_io")
    allowed = [np._core.multiarray._reconstruct, np.ndarray, np.dtype, np.dtypes.UInt32DType]
    with torch.serialization.safe_globals(allowed):
        stored = torch.load(shared("golden/imagenet/generator_posttrained.pth"), weights_only=True)
    reference.load_state_dict({our_name(name): x for name, x in stored["model"].items()})
    clean = vectors["train.images"]
    corrupted, weight = FixedNoise(level=0.8)(clean, vectors["train.noise"], None)
    loss, _ = reconstruction_loss(reference(corrupted, vectors["labels"]), clean, weight, adaptive=True)
    loss.backward()
    assert relative_error(loss, vectors["train.loss"]) < 2e-5
    parameters = dict(reference.named_parameters())
    for name in stored["model"]:
        assert relative_error(parameters[our_name(name)].grad, vectors[f"train.grad.{name}"]) < 2e-5, name

    muon = Optimiser(reference, OptimiserSettings(name="muon", lr=1), False).rules[0]
    assert set(muon.param_groups[0]["params"]) == {parameters[our_name(n)] for n in config["muon_parameters"]}


@pytest.mark.parametrize(
    ("width", "depth", "heads", "parameters"), [(768, 16, 12, 115_063_936), (1024, 32, 16, 405_045_120)]
)
def test_the_papers_sizes(width, depth, heads, parameters):
    with torch.device("meta"):
        generator = Generator(
            Architecture(resolution=256, patch=16, width=width, depth=depth, heads=heads), 1000
        )
        assert generator(torch.empty(2, 3, 256, 256), torch.zeros(2, dtype=torch.long)).shape == (
            2,
            3,
            256,
            256,
        )
    assert sum(p.numel() for p in generator.parameters()) == parameters


@pytest.mark.parametrize("overlap", [0, 1, 2])
def test_patches_that_agree_give_back_their_image(overlap):
    image, size = torch.randn(2, 3, 12, 12), 4 + 2 * overlap
    squares = torch.nn.functional.unfold(image, size, stride=4, padding=overlap)
    tokens = squares.unflatten(1, (3, -1)).permute(0, 3, 2, 1).flatten(2)
    torch.testing.assert_close(unpatchify(tokens, 3, 4, overlap), image)


def test_overlap_turns_a_step_between_patches_into_a_ramp():
    tokens = torch.tensor([0.0, 1, 0, 1]).view(1, 4, 1).expand(-1, -1, 3 * 12 * 12)
    assert unpatchify(tokens, 2, 8, 2).diff().abs().max() == pytest.approx(0.25)
