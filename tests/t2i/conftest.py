from functools import partial

import pytest
from t2i.helpers import train


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, private_cache):
    """The tiny recipe, uninterrupted. Copy it before changing it."""
    return train(tmp_path_factory.mktemp("t2i") / "run")


@pytest.fixture
def t2i(priming):
    return partial(priming, "t2i")
