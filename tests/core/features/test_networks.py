"""The paper's frozen networks, against outputs of the authors' code."""

import tracemalloc

import msgpack
import numpy as np
import pytest
import torch

from priming.core.errors import UserError
from priming.core.features.encoders import Encoder, EncoderSettings
from priming.core.features.networks import Lpips
from priming.core.losses.reconstruction import random_boxes, reconstruction_loss
from priming.core.precision import full_precision
from priming.core.recipe import PerceptualSettings
from priming.core.train.perceptual import Perceptual
from support import golden, relative_error, shared

READOUTS = ("map", "mean", "std", "mean_2", "std_2", "mean_4", "std_4")


def outputs(settings, vectors, device):
    with full_precision(device):
        return settings.build(device)(vectors.pop("images_uint8").to(device) / 255)


@pytest.mark.parametrize("file", ["mae_weights.safetensors", "mae_flax", "mae_flax/ema_params.msgpack"])
def test_resnet_mae(device, file):
    vectors, _ = golden("imagenet/mae_io")
    settings = EncoderSettings(
        name="resnet-mae", pretrained=shared(f"golden/imagenet/{file}"), readouts=READOUTS
    )
    found = outputs(settings, vectors, device)
    found = {"mae__" + name.removesuffix("/map").replace("/", "_"): x[:, 0] for name, x in found.items()}
    assert found.keys() == vectors.keys() and len(found) == 84
    assert max(relative_error(found[name], x) for name, x in vectors.items()) < 1e-4


def test_convnext(device):
    vectors, _ = golden("imagenet/convnext_io")
    settings = EncoderSettings(
        name="convnext-v2", pretrained=shared("golden/imagenet/convnext_weights.safetensors")
    )
    found = outputs(settings, vectors, device)
    found = {
        "convnext__" + k.removesuffix("/map").replace("stage", "convenxt_stage_"): x for k, x in found.items()
    }
    assert found.keys() == vectors.keys() and len(found) == 13
    assert max(relative_error(found[name][:, 0], x) for name, x in vectors.items()) < 1e-4


def test_the_flax_file_is_never_held_whole(tmp_path):
    sizes = {"width": 64, "depths": (3, 3, 3)}
    original = EncoderSettings(name="resnet-mae", pretrained=False, architecture=sizes).network()
    tree = {}
    for name, x in original.state_dict().items():
        *parents, leaf = name.replace("stages.", "stages_").split(".")
        parents = [f"layers_{part}" if part.isdecimal() else part for part in parents]
        node = tree
        for part in ("params", "encoder", *parents):
            node = node.setdefault(part, {})
        array = (x.permute(2, 3, 1, 0) if x.ndim == 4 else x).numpy()
        leaf = "kernel" if x.ndim == 4 else leaf.replace("weight", "scale")
        node[leaf] = msgpack.ExtType(1, msgpack.packb([array.shape, "float32", array.tobytes()]))
    (file := tmp_path / "weights.msgpack").write_bytes(msgpack.packb(tree))
    tracemalloc.start()
    loaded = EncoderSettings(name="resnet-mae", pretrained=file, architecture=sizes).network()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    torch.testing.assert_close(loaded.state_dict(), original.state_dict())
    assert peak < 0.75 * file.stat().st_size
    file.write_bytes(file.read_bytes()[:-100_000])
    with pytest.raises(UserError, match="Cannot load resnet-mae"):
        EncoderSettings(name="resnet-mae", pretrained=file, architecture=sizes).network()


def test_the_whole_reconstruction_loss():
    vectors, _ = golden("imagenet/reconstruction")
    convnext = shared("golden/imagenet/convnext_weights.safetensors")
    encoders = [
        {"name": "pixels", "weight": 0.4},
        {"name": "convnext-v2-pooled", "pretrained": convnext, "weight": 0.1},
    ]
    perceptual = Perceptual(
        PerceptualSettings(encoders=encoders, max_level=0.8), True, torch.device("cpu"), False
    )
    vgg, heads = (
        {k.removeprefix(p): x for k, x in vectors.items() if k.startswith(p)} for p in ("vgg.", "lpips.")
    )
    lpips = Lpips(widths=[heads[f"lin{i}.model.1.weight"].shape[1] for i in range(5)])
    lpips.take(vgg, heads)
    perceptual.encoders[0] = Encoder(lpips)

    prediction, target, ones = vectors["prediction"].requires_grad_(), vectors["target"], torch.ones(4)
    arguments = (prediction / 2 + 0.5, target / 2 + 0.5, vectors["boxes"], ones, vectors["levels"])
    terms = [term.loss for term in perceptual(*arguments)]
    loss = reconstruction_loss(prediction, target, ones, adaptive=True).loss + sum(terms)
    loss.backward()
    assert relative_error(sum(terms), vectors["full.perceptual"].mean()) < 2e-5
    assert relative_error(loss, vectors["full.loss"]) < 2e-5
    assert relative_error(prediction.grad, vectors["full.grad"]) < 1e-2
    raw = [next(iter(term.stats.values())) for term in perceptual(*(x[:3] for x in arguments))]
    for value, name in zip(raw, ("lpips", "convnext"), strict=True):
        assert relative_error(value, vectors[f"full.{name}"][:3].mean()) < 2e-5


def test_lpips_is_torchmetrics_own(tmp_path):
    from torchmetrics.functional.image.lpips import _LPIPS

    theirs = _LPIPS(net="vgg", pnet_rand=True)
    vgg = {"features." + name.split(".", 1)[1]: x for name, x in theirs.net.state_dict().items()}
    torch.save(vgg, tmp_path / "vgg.pth")
    ours = EncoderSettings(name="lpips", pretrained=tmp_path / "vgg.pth").build()
    a, b = torch.rand(2, 2, 3, 32, 32)
    first, second = ours(a), ours(b)
    distance = sum((first[name] - second[name]).square().sum((1, 2)) for name in first)
    assert relative_error(distance, theirs(a, b, normalize=True).flatten()) < 1e-3


def test_crops_lie_inside_the_image_and_reach_its_edges():
    top, left, tall, wide = random_boxes(torch.rand(20_000, 4), 256, 256).T
    assert top.min() == left.min() == 0 and (top + tall).max() == (left + wide).max() == 256
    assert (tall * wide).min() / 256**2 == pytest.approx(0.08, abs=0.005)
    assert (wide / tall).log().abs().max() == pytest.approx(np.log(4 / 3), abs=0.02)


def test_inception_passes_gradients_to_the_image():
    images = torch.rand(1, 3, 32, 32, requires_grad=True)
    EncoderSettings(name="inception", pretrained=False, size=80).build()(images)[
        "pooled/map"
    ].sum().backward()
    assert images.grad.abs().min() > 0
