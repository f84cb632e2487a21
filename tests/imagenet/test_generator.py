import pytest
import torch

import priming.imagenet
from priming.core.corruption import FixedNoise
from priming.core.losses.reconstruction import reconstruction_loss
from priming.core.nn.patches import unpatchify
from priming.core.precision import full_precision
from priming.core.storage import renamed
from priming.core.train.optimiser import Optimiser, OptimiserSettings
from priming.imagenet.generator import Architecture, Generator
from priming.imagenet.released import RENAMES
from support import golden, relative_error, shared


def our_name(name):
    return next(iter(renamed({name: None}, RENAMES)))


@pytest.mark.parametrize("weights", ["online", "ema"])
@pytest.mark.parametrize("stage", ["pretrained", "posttrained"])
def test_the_authors_checkpoints_give_their_outputs(device, stage, weights):
    vectors, _ = golden("imagenet/generator_io")
    model = priming.imagenet.load(shared(f"golden/imagenet/generator_{stage}.pth"), weights, device)
    with full_precision(device):
        output = model.generator(vectors["noise"].to(device), vectors["labels"].to(device))
    assert relative_error(output, vectors[f"{stage}.{weights}"]) < 2e-5
    assert f"{model.config['stage']}ed" == stage
    assert ("resnet-mae" in model.config["training_encoders"]) == (stage == "posttrained")


def test_golden_training_step():
    vectors, config = golden("imagenet/generator_io")
    reference = priming.imagenet.load(shared("golden/imagenet/generator_posttrained.pth"), "online").generator
    clean = vectors["train.images"]
    corrupted, weight, _ = FixedNoise(level=0.8)(clean, vectors["train.noise"], None)
    loss, _ = reconstruction_loss(reference(corrupted, vectors["labels"]), clean, weight, adaptive=True)
    loss.backward()
    assert relative_error(loss, vectors["train.loss"]) < 2e-5
    parameters = dict(reference.named_parameters())
    wanted = {
        our_name(k.removeprefix("train.grad.")): x for k, x in vectors.items() if k.startswith("train.grad.")
    }
    for name, parameter in parameters.items():
        assert relative_error(parameter.grad, wanted[name]) < 2e-5, name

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
