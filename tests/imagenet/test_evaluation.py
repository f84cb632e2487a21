import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_fidelity
from PIL import Image

from priming.core.evaluation.judges import View
from priming.core.features.encoders import EncoderSettings
from priming.core.features.networks import Inception
from priming.core.snapshot import Snapshot
from priming.core.train.loop import describe
from priming.imagenet import names, protocol
from priming.imagenet.data import open_fashion
from priming.imagenet.model import ImageModel
from support import assert_same_weights, run_process, run_tiny, tiny_task, write_images


@pytest.fixture
def score(command):
    return lambda *arguments: json.loads(command("evaluate", *arguments, "--json", "--set=device=cpu").out)


def test_the_inception_scores_are_torch_fidelitys(tmp_path, score):
    network, data = Inception(), open_fashion(32, False)
    network.randomise()
    for module in network.modules():
        module.momentum = None
    network(data.load(np.arange(4)).data / 255)  # Batch norms that fit the data make the features vary.
    network.fc.weight.data *= 20
    torch.save({name.removeprefix("layers."): x for name, x in network.state_dict().items()}, "inception.pth")
    for name, first in {"real": 0, "fake": 100}.items():
        Path(name).mkdir()
        for i in range(20):
            Image.fromarray(data.pixels[first + i]).save(f"{name}/{i:02}.png")
    result = score("fake", "--data=real", "--metric=fid", "--set=evaluate.inception.pretrained=inception.pth")
    options = {"feature_extractor_weights_path": "inception.pth", "feature_layer_prc": "2048", "cuda": False}
    options |= {"feature_extractor": "inception-v3-compat", "save_cpu_ram": True, "verbose": False}
    theirs = torch_fidelity.calculate_metrics(
        input1="fake", input2="real", fid=True, isc=True, prc=True, **options
    )
    keys = {
        "fd": "frechet_inception_distance",
        "score": "inception_score_mean",
        "precision": "precision",
        "recall": "recall",
    }
    assert result["metrics"] == pytest.approx({f"stand_in_{k}": theirs[v] for k, v in keys.items()}, rel=1e-3)
    assert theirs["inception_score_mean"] > 1.05 and theirs["precision"] != theirs["recall"]


def test_seeds_are_averaged_and_processes_change_nothing(score, finished_run):
    both = score(finished_run, "--num=75", "--seed=4", "--seeds=2")
    singles = [score(finished_run, "--num=75", f"--seed={seed}")["metrics"] for seed in (4, 5)]
    assert both["per_seed"] == singles and both["metrics"]["fd"] == pytest.approx(
        np.mean([x["fd"] for x in singles])
    )
    arguments = ["--num=75", "--seed=4", "--seeds=2", "--processes=2", "--json", "--set=device=cpu"]
    shared = json.loads(run_process("imagenet", "evaluate", finished_run, *arguments).stdout)
    assert shared["metrics"] == pytest.approx(both["metrics"], rel=1e-4)


def test_stored_statistics_score_like_the_data(command, score, finished_run):
    command("stats", "--recipe=tiny", "--held-out", "--out=refs/a.npz", "--set=device=cpu")
    direct = score(finished_run)
    for reference in ("refs/a.npz", "refs"):
        stored = score(finished_run, "--reference", reference)
        assert stored["reference"]["num_samples"] == 2000 and stored["reference"]["split"] == "held-out"
        assert stored["metrics"]["fd"] == pytest.approx(direct["metrics"]["fd"], rel=0.3)
    with np.load("refs/a.npz") as file:
        np.savez("bare.npz", mu=file["mu"], sigma=file["sigma"])
    assert score(finished_run, "--reference=bare.npz")["metrics"] == {"fd": stored["metrics"]["fd"]}

    np.savez("wide.npz", mu=np.zeros(3), sigma=np.eye(3))
    Path("text.npz").write_text("not arrays")
    for arguments, message in [
        (["--reference=refs", "--set=evaluate.encoder.size=64"], "the size is 32, and here it is 64"),
        (["--reference=wide.npz"], "another encoder"),
        (["--reference=text.npz"], "is not an .npz"),
        (["--reference=bare.npz", "--metric=fd,fid"], "one --metric"),
        (["--reference=published"], "this is not"),
        (["--metric=fdr"], "FDr is left out"),
        (["--metric=kid"], "fd, fid, fdr"),
    ]:
        assert message in command("evaluate", finished_run, *arguments, status=1).err
    assert "exists" in command("stats", "--recipe=tiny", "--out=refs/a.npz", status=1).err


def test_a_folder_of_samples_scores_like_its_model(command, score, finished_run):
    command("sample", finished_run, "--num=60", "--out=drawn")
    command("stats", "--recipe=tiny", "--out=a.npz", "--num=100")
    wanted = json.loads(command("evaluate", finished_run, "--num=60", "--reference=a.npz", "--json").out)
    result = json.loads(command("evaluate", "drawn", "--recipe=tiny", "--reference=a.npz", "--json").out)
    assert result["metrics"] == pytest.approx(wanted["metrics"], rel=1e-3)
    assert (result["num_samples"], result["encoder"]["used_in_training"]) == (60, None)
    assert "Say what to score" in command("evaluate", "drawn", status=1).err
    assert "squares of one size" in command("evaluate", write_images(Path("odd"), {"": 5}), status=1).err


def test_scores_during_training_change_nothing_and_resume(tmp_path, score, finished_run):
    run_tiny(tmp_path / "run", "evaluate.every=4", "posttrain.steps=4")
    run = run_tiny(tmp_path / "run", "evaluate.every=4")
    lines = [json.loads(line) for line in (run / "scores.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [4, 8, 10] and lines[-1]["metrics"] == score(run)["metrics"]
    assert_same_weights(run, finished_run)


def test_options_outrank_a_runs_statistics(tmp_path, score):
    np.savez("a.npz", mu=np.zeros(128), sigma=np.eye(128))
    run = run_tiny(tmp_path / "run", "posttrain.steps=0", "evaluate={stats='a.npz',num=8}")
    assert "a.npz" in score(run)["reference"]["name"]
    assert "Fashion" in score(run, "--reference=data")["reference"]["name"]


@pytest.fixture
def imagenet_model(tmp_path):
    """Untrained, and tiny but for its resolution and its classes."""
    config = describe(tiny_task("model={resolution=256,patch=64}", "data.cache=unused"))
    config |= {"classes": names.imagenet_classes(), "data": {"fingerprint": None, "packaged": False}}
    config["training_encoders"] = ["test_convnext (random weights)"]
    generator = ImageModel(config).generator
    torch.nn.init.normal_(generator.final.weight, std=0.1)
    Snapshot(config, {"ema": generator.state_dict()}).save(tmp_path / "model")
    return tmp_path / "model"


def test_fdr_is_the_mean_of_the_ratios(score, command, hub, monkeypatch, imagenet_model):
    """With small encoders in the place of the six."""
    view = View(EncoderSettings(name="test_convnext", pretrained=False, size=32), 0, False)
    monkeypatch.setattr(protocol, "FDR", {judge._replace(view=view): x for judge, x in protocol.FDR.items()})
    assert "hf auth login" in command("evaluate", imagenet_model, "--metric=fdr", status=1).err
    for number, judge in enumerate(protocol.FDR):
        np.savez(hub / Path(judge.published[0].file).name, mu=np.full(64, number), sigma=np.eye(64), avg_mu=0)
    result = score(imagenet_model, "--metric=fdr", "--num=6")
    divisors = {
        "inception": 1.68,
        "siglip": 0.6,
        "mae": 0.04,
        "dinov2": 14.19,
        "clip": 5.6,
        "convnext": 56.87,
    }
    ratios = [result["metrics"][f"fd_{name}"] / divisor for name, divisor in divisors.items()]
    assert [result["metrics"][name] for name in ("fdr5", "fdr6")] == pytest.approx(
        [np.mean(ratios[:5]), np.mean(ratios)]
    )
    assert "guided_diffusion" in result["reference"]["name"] and result["encoder"]["used_in_training"]
    shutil.move(hub, "copies")
    assert (
        score(imagenet_model, "--metric=fdr", "--num=6", "--reference=copies")["metrics"] == result["metrics"]
    )


def test_imagenet_is_scored_against_the_published_reference(score, hub, imagenet_model):
    network = Inception()
    network.randomise()
    torch.save(
        {k.removeprefix("layers."): x for k, x in network.state_dict().items()}, hub / Inception.download.file
    )
    np.savez(hub / "jit_in256_stats.npz", mu=np.zeros(2048), sigma=np.eye(2048))
    torch.save(torch.rand(10, 2048), hub / "VIRTUAL_imagenet256_labeled_inception.pt")
    result = score(imagenet_model, "--metric=fid", "--num=4")
    assert list(result["metrics"]) == ["fid", "inception_precision", "inception_recall", "inception_score"]
    assert "jit_in256" in result["reference"]["name"] and result["reference"]["split"] == "published"


def test_the_published_file_names():
    assert [Path(judge.published[0].file).name for judge in protocol.FDR][1:3] == [
        "vit_so400m_patch16_siglip_256_v2_webli_in256_t224_stats.npz",
        "vit_large_patch16_224_mae_in256_t224_stats.npz",
    ]


def test_fdrs_convnext_feature_comes_before_the_heads_norm():
    sizes = {"dims": (8, 8, 8, 8), "depths": (1, 1, 1, 1)}
    encoder = (
        list(protocol.FDR)[-1].encoder.model_copy(update={"pretrained": False, "architecture": sizes}).build()
    )
    images, backbone = torch.rand(2, 3, 224, 224), encoder.network
    wanted = backbone.model.forward_features(backbone.normalise(images)).mean((2, 3))
    torch.testing.assert_close(encoder(images)["layer3/mean"][:, 0], wanted)
