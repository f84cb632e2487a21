import sys

import pytest
from world.kit import train

from priming.core.cli import main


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
def world(monkeypatch, capsys):
    """Runs `priming world ...` in this process. Any exception that would be a traceback fails the test."""

    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["priming", "world", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        output = capsys.readouterr()
        assert exit_.value.code == status, output.err
        return output

    return run
