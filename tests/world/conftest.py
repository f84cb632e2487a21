from functools import partial

import pytest
from world.kit import train


@pytest.fixture(scope="session")
def world_run(tmp_path_factory, private_cache):
    """The tiny recipe, uninterrupted. Copy it before changing it."""
    return train(tmp_path_factory.mktemp("world") / "run")


@pytest.fixture(scope="session")
def vae(tmp_path_factory):
    """A folder with a small VAE of stride 2, with SD3's scale and shift."""
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    sizes = {"block_out_channels": [8, 8], "norm_num_groups": 2, "latent_channels": 2}
    folder = tmp_path_factory.mktemp("vae")
    AutoencoderKL(**blocks, **sizes, scaling_factor=1.5305, shift_factor=0.0609).save_pretrained(folder)
    return folder


@pytest.fixture
def world(priming):
    return partial(priming, "world")
