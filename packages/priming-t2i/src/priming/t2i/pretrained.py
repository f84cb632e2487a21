"""Frozen networks from transformers: whole, or an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from priming.core.errors import UserError


@contextmanager
def loading(role: str, name: str) -> Iterator[None]:
    """Around any reading of `name`, a hub id or a folder."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # It would list every weight of a decoder that is left out.
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # The hub, the network and the file readers share no base class.
        problem = " ".join(str(error).split())[:300]
        raise UserError(
            f"Cannot load the {role} {name!r}: {problem}\nIt comes from the Hugging Face Hub on first use. "
            "For an offline machine, copy the Hugging Face cache from another, or name a folder with a copy."
        ) from error
    finally:
        logging.set_verbosity(verbosity)


def load_whole(kind: Any, role: str, name: str) -> Any:
    """`kind.from_pretrained(name)` in fp32. transformers alone would fill any gap with random weights."""
    with loading(role, name):
        network, info = kind.from_pretrained(name, output_loading_info=True, trust_remote_code=False)
    if missing := sorted(info["missing_keys"]):
        raise UserError(
            f"{name} is not a whole {role}: it lacks {len(missing)} tensors, such as {missing[0]}."
        )
    return network.float().requires_grad_(False).eval()
