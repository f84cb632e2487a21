import pytest
import timm
import torch
from scipy.spatial.distance import pdist

from priming.core.errors import UserError
from priming.core.features.encoders import Encoder, EncoderSettings
from priming.core.features.readouts import read_out
from priming.core.features.scales import Calibration, pair_rms
from priming.core.losses import Energy, Frechet, Laplacian, OptimalTransport
from priming.core.matching import DistributionMatching

SETUPS = {
    "ot": (OptimalTransport(), "calibrated"),
    "ot-pair-rms": (OptimalTransport(epsilon=0.05), "pair-rms"),
    "energy": (Energy(), "calibrated"),
    "laplacian": (Laplacian(), "pair-rms"),
    "frechet": (Frechet(0.5), "calibrated"),
}
each_setup = pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)


@each_setup
@pytest.mark.parametrize("references", [True, False])
def test_a_loop_of_your_own_learns(device, setup, references):
    shift, spread = (torch.full((3, 1, 1), 0.02, device=device, requires_grad=True) for _ in range(2))
    optimiser = torch.optim.Adam([shift, spread], 0.02)
    matching = DistributionMatching(lambda images: 100 * images.flatten(1), *setup).to(device)
    for _ in range(100):
        active, reference = (shift + spread * torch.randn(128, 3, 1, 1, device=device)).chunk(2)
        real = 0.5 + 0.2 * torch.randn(64, 3, 1, 1, device=device)
        matching(active, reference if references else None, real).backward()
        optimiser.step()
        optimiser.zero_grad()
    assert (shift - 0.5).abs().max() < 0.1 and (spread - 0.2).abs().max() < 0.1


@each_setup
def test_state_dict_resumes_and_collapse_stays_finite(setup):
    first, second = (DistributionMatching("pixels", *setup) for _ in range(2))
    collapsed = torch.ones(4, 3, 2, 2, requires_grad=True)
    first(collapsed, collapsed, collapsed).backward()
    assert collapsed.grad.isfinite().all()
    first(*torch.rand(3, 4, 3, 2, 2))
    second.load_state_dict(first.state_dict())
    images = 5 * torch.rand(3, 4, 3, 2, 2)
    assert first(*images) == second(*images)


@pytest.mark.parametrize("per_position", [False, True])
def test_loss_is_the_weighted_mean_of_separate_problems(per_position):
    encoders = [
        Encoder(lambda x: {"a": x, "b": x.square()}, per_position=per_position, weight=3),
        Encoder(lambda x: x.mean((2, 3))),
    ]
    matching, images = DistributionMatching(encoders), [torch.rand(2, n, 3, 2, 2) for n in (4, 5, 6)]
    loss, scales = matching(*images), matching.calibration.scales()

    def arrange(x):
        return x.flatten(3).permute(0, 3, 1, 2) if per_position else x.flatten(2)

    branches = [(1.5, arrange), (1.5, lambda x: arrange(x.square())), (1, lambda x: x.mean((3, 4)))]
    expected = sum(
        weight * OptimalTransport()(*(branch(x) / scale for x in images)).loss
        for (weight, branch), scale in zip(branches, scales.values(), strict=True)
    )
    torch.testing.assert_close(loss, expected)


def test_calibration_is_the_median_distance_and_then_stays():
    features, calibration = torch.randn(2000, 1, 8) * torch.rand(2000, 1, 1), Calibration()
    calibration.observe({"x": features})
    scale = calibration.scales()["x"]
    assert scale == pytest.approx(torch.from_numpy(pdist(features[:, 0])).median().item(), rel=0.02)
    calibration.observe({"x": 100 * features})
    assert calibration.scales()["x"] == scale


def test_pair_rms_from_references_agrees_with_the_papers_formula():
    centres = 3 * torch.randn(64, 1, 4, 32)
    active, reference = centres + torch.randn(2, 64, 16, 4, 32)
    real = centres + 0.5 + 0.3 * torch.randn(64, 1, 4, 32)

    def mean_square(a, b):
        return (a[:, :, None] - b[:, None]).square().sum(-1).mean()

    paper = (mean_square(active, real) / 2 + mean_square(active, reference) / 2).sqrt()
    assert pair_rms({"x": reference}, {"x": real})["x"].item() == pytest.approx(paper.item(), rel=0.01)


@pytest.mark.parametrize(("name", "size"), [("test_resnet", 32), ("test_vit", None)])
@pytest.mark.parametrize("layers", [(), (0, 1)])
def test_timm_models_stay_frozen_and_pass_gradients(device, name, size, layers):
    model = timm.create_model(name)
    before = {key: x.clone() for key, x in model.state_dict().items()}
    matching = DistributionMatching(Encoder(model, layers=layers, size=size)).to(device).train()
    images = torch.rand(3, 4, 3, 24, 24, device=device, requires_grad=True)
    matching(*images).backward()
    assert images.grad[0].any() and not images.grad[1:].any()
    torch.testing.assert_close(model.cpu().state_dict(), before, rtol=0, atol=0)


def test_a_pretrained_encoder_gives_timms_own_features():
    model, images = (
        timm.create_model("resnet18.a1_in1k", True, num_classes=0).eval(),
        torch.rand(2, 3, 224, 224),
    )
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    (features,) = Encoder("resnet18.a1_in1k")(images).values()
    torch.testing.assert_close(features[:, 0], model((images - mean) / std), rtol=1e-3, atol=1e-4)


def test_window_readouts():
    x, pool = torch.randn(2, 3, 4, 6), torch.nn.AvgPool2d(2)
    torch.testing.assert_close(read_out(x, "mean_2"), pool(x).flatten(2).mT)
    torch.testing.assert_close(read_out(x, "std_2") ** 2, (pool(x * x) - pool(x) ** 2).flatten(2).mT)
    torch.testing.assert_close(read_out(x, "std")[:, 0], x.std((2, 3), correction=0))


def test_refusals():
    images = torch.rand(4, 3, 8, 8)
    with pytest.raises(UserError, match="float images"):
        DistributionMatching("pixels")(images, images, images.byte())
    with pytest.raises(UserError, match="at least 2 active"):
        DistributionMatching("pixels")(images[:1], None, images)
    with pytest.raises(UserError, match="no model called 'resnet81'"):
        DistributionMatching("resnet81")
    with pytest.raises(UserError, match="layers"):
        EncoderSettings(name="test_resnet", pretrained=False, layers=[9]).build()
