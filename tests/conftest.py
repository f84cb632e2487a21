import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from priming.core.cli import main
from priming.core.downloads import Download
from support import run_tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # The workers inherit this, and have a core each.
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Image caches go to a temporary folder. Downloaded weights stay where they were."""
    from huggingface_hub.constants import HF_HOME

    os.environ["HF_HOME"] = HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, private_cache):
    """The tiny recipe, uninterrupted. Copy it before changing it."""
    return run_tiny(tmp_path_factory.mktemp("finished") / "run")


@pytest.fixture
def command(priming):
    return partial(priming, "imagenet")


@pytest.fixture
def priming(monkeypatch, capsys):
    """Runs `priming ...` in this process. Any exception that would be a traceback fails the test."""

    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["priming", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        output = capsys.readouterr()
        assert exit_.value.code == status, output.err
        return output

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for every download. Put a file at `hub / its name`; any other is refused as gated."""
    folder = tmp_path / "hub"
    folder.mkdir()

    def fetch(download):
        if not (path := folder / Path(download.file).name).exists():
            raise OSError("401: the repository is gated")
        return path

    monkeypatch.setattr(Download, "_from_hub", fetch)
    monkeypatch.setattr(Download, "_from_web", fetch)
    monkeypatch.setattr(Download, "cached", lambda self: None)
    return folder
