import sys

import pytest
from t2i.helpers import train

from priming.core.cli import main


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, private_cache):
    """The tiny recipe, uninterrupted. Copy it before changing it."""
    return train(tmp_path_factory.mktemp("t2i") / "run")


@pytest.fixture
def t2i(monkeypatch, capsys):
    """Runs `priming t2i ...` in this process. Any exception that would be a traceback fails the test."""

    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["priming", "t2i", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        output = capsys.readouterr()
        assert exit_.value.code == status, output.err
        return output

    return run
