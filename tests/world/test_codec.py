"""The VAE against diffusers' own calls, and the cache of its posteriors."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, AutoencoderTiny
from safetensors.torch import load_file, save_file
from world.kit import SHORT, make_task, train, write_pairs

import priming.world
from priming.core.data.dataset import Batch
from priming.core.errors import UserError
from priming.core.precision import full_precision
from priming.core.randomness import Draws
from priming.world.codec import VaeCodec, VaeEncoder
from priming.world.upsampling import Doubling
from priming.world.vae import META, SD3, WEIGHTS, VaeSettings
from support import metrics_of, relative_error, shared

CPU = torch.device("cpu")


@pytest.fixture
def encoded(monkeypatch):
    """How many frames each call of the VAE's encoder took."""
    counts, forward = [], VaeEncoder.forward
    monkeypatch.setattr(
        VaeEncoder, "forward", lambda self, x: counts.append(len(x) * (not x.is_meta)) or forward(self, x)
    )
    return counts


@torch.no_grad()
def test_latents_are_scaled_samples_of_the_posterior_with_no_shift(vae):
    frames = torch.from_numpy(np.load(shared("data/robot/rt1_frames/fractal_sample.npz"))["image"][:1])
    frames, codec = frames.permute(0, 3, 1, 2), VaeCodec(16, VaeSettings(name=str(vae)))
    squeezed = torch.nn.functional.interpolate(frames / 255, (16, 16), mode="bilinear", antialias=True)
    original = AutoencoderKL.from_pretrained(vae)
    posterior = original.encode(2 * squeezed - 1).latent_dist
    latents = codec.latents(codec.store(frames).expand(2000, -1, -1, -1, -1), Draws((0,), range(2000), CPU))
    standard = (latents / 1.5305 - posterior.mean) / posterior.std
    assert standard.mean(0).abs().max() < 0.1 and (standard.std(0) - 1).abs().max() < 0.08
    expected = original.decode(latents[:1] / 1.5305).sample / 2 + 0.5
    torch.testing.assert_close(codec.decode(latents[:1]), expected, rtol=0, atol=1e-5)


def test_each_frame_of_a_window_is_drawn_afresh(vae):
    codec, stored = VaeCodec(16, VaeSettings(name=str(vae))), torch.ones(3, 5, 2, 2, 8, 8)
    batch = Batch(stored[:, 4], (stored[:, :4], torch.zeros(3, 4, 2)))
    draws = [codec.draw(batch, Draws((step,), range(3), CPU)) for step in (0, 1)]
    frames = torch.cat([codec.encode(x).reshape(-1, 128) for d in draws for x in (d.data, d.condition[0])])
    assert len(frames.unique(dim=0)) == 30


def test_the_papers_vae_has_its_published_size():
    settings = VaeSettings(name=SD3, subfolder="vae")
    assert sum(p.numel() for p in settings.build(META).parameters()) == 83_819_683
    assert VaeCodec(256, settings).stored_shape() == (2, 16, 32, 32)


def test_a_vae_without_a_posterior(tmp_path):
    widths = {"encoder_block_out_channels": [4, 4], "decoder_block_out_channels": [4, 4]}
    original = AutoencoderTiny(**widths, num_encoder_blocks=[1, 1], num_decoder_blocks=[1, 1])
    original.save_pretrained(tmp_path / "vae")
    codec, images = VaeCodec(16, VaeSettings(name="vae")), torch.rand(2, 3, 16, 16)
    latents = codec.latents(codec.store(images), Draws((0,), range(2), CPU))
    torch.testing.assert_close(latents, original.encode(2 * images - 1).latents, rtol=0, atol=1e-3)


def test_each_frame_is_encoded_once_in_a_whole_run(vae, tmp_path, encoded, world):
    data = write_pairs(tmp_path / "data" / "train", [6, 9, 7]).parent
    write_pairs(data / "val", [8], first=3)
    settings = (f"model.vae.name={vae}", "model.patch=1")
    run = train(tmp_path / "run", *settings, *SHORT, data=data)
    assert sum(encoded) == 22 and len(metrics_of(run)) == 3
    assert json.loads(world("evaluate", run, "--json").out)["reference"]["codec"].startswith("local:")
    assert sum(encoded) == 30

    write_pairs(data / "train", [10], first=1)  # One episode changes, and another's cache is cut off.
    file = make_task(*settings, data=data).dataset.clips[0].file
    file.write_bytes(file.read_bytes()[:-1])
    assert len(make_task(*settings, data=data).dataset) == 2 + 6 + 3 and sum(encoded) == 30 + 10 + 6

    assert str(vae.parent) not in (run / "model" / "config.json").read_text()
    model, moved = priming.world.load(run), shutil.copytree(vae, tmp_path / "moved")
    assert not list(model.codec.children())
    train(
        tmp_path / "further", f"model.vae.name={moved}", "pretrain.steps=0", *SHORT[1:], data=data, init=run
    )
    shutil.rmtree(moved)
    with pytest.raises(UserError, match="has moved"):
        model.reset(torch.rand(1, 3, 16, 16))
    model.use_vae(vae)
    assert model.sample(torch.rand(1, 4, 3, 20, 30), torch.zeros(1, 5, 2)).shape == (1, 2, 3, 16, 16)


def test_jobs_share_the_building_of_a_cache(vae, tmp_path, encoded):
    tasks = [make_task(f"model.vae.name={vae}", f"data.cache={tmp_path}") for _ in range(2)]
    tasks[0].outline()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda task: task.open_dataset(False), tasks)
    assert sum(encoded) == 280 and first.fingerprint == second.fingerprint


def test_other_weights_get_another_cache_and_faulty_ones_are_refused(vae, tmp_path):
    file = shutil.copytree(vae, tmp_path / "copy") / WEIGHTS
    save_file(dict(list(load_file(vae / WEIGHTS).items())[1:]), file)
    whole, faulty = VaeSettings(name=str(vae)), VaeSettings(name="copy")
    assert whole.identity() != faulty.identity()
    with pytest.raises(UserError, match=r"Cannot load the VAE .* lacks"):
        faulty.build(CPU)
    file.unlink()
    with pytest.raises(UserError, match="The VAE lacks"):
        make_task("model.vae.name=copy")
    with pytest.raises(UserError, match="multiple of its stride"):
        VaeCodec(15, whole).stored_shape()


def test_a_gated_vae_stops_the_run_before_any_decoding(hub, tmp_path, world):
    arguments = [
        "--recipe",
        "bridge",
        "--data",
        shared("data/robot/bridge_mp4npz"),
        "--set",
        "data.cache=cache",
    ]
    assert "hf auth login" in world("train", *arguments, status=1).err
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("side", [1, 2, 5])
def test_the_folded_decoder_has_the_outputs_and_gradients_of_diffusers(vae, device, side):
    plain, codec = AutoencoderKL.from_pretrained(vae).to(device), VaeCodec(16, VaeSettings(name=str(vae)))
    latents = torch.randn(3, 2, side, side + 1, device=device, requires_grad=True)
    with full_precision(device):
        got, want = codec.decode(latents), plain.decode(latents / 1.5305).sample / 2 + 0.5
        gradients = [torch.autograd.grad(x.square().sum(), latents)[0] for x in (got, want)]
    assert sum(isinstance(layer, Doubling) for layer in codec.modules()) == 1
    assert relative_error(got, want) < 1e-5 and relative_error(*gradients) < 1e-4
