"""What the numbers of an action mean, and how each source's own are brought to that."""

from typing import Literal

import numpy as np
from pydantic import PositiveInt

from priming.core.console import warn
from priming.core.errors import UserError
from priming.core.settings import Settings
from priming.world.episodes.source import JOINED, NPZ, RT1_FIELDS

Kind = Literal["normalised", "rt1", "bridge"]
BRIDGE_SCALE = np.array([35] * 3 + [5.6] * 3, np.float32)
BRIDGE_LIMIT = np.array([1.74] * 3 + [1.39] * 3, np.float32)
SCALE_LIMIT = 8


class Convention(Settings):
    """`rt1` and `bridge` are the paper's vectors. `normalised` actions are those of `origin`, as stored."""

    kind: Kind
    width: PositiveInt
    origin: str | None = None

    def __str__(self) -> str:
        what = f"those of {self.origin}" if self.origin else f"the paper's {self.kind} vector"
        return f"{what}, {self.width} wide"

    def require(self, found: "Convention", where: str) -> None:
        """Refuse other actions than the model's own."""
        if found != self:
            raise UserError(
                f"The model's actions are {self}, and the actions in {where} are {found}. "
                "A model cannot be driven by actions of another convention."
            )


def map_bridge(raw: np.ndarray) -> np.ndarray:
    """Bridge-V2's commands `[..., 7]` as the paper's vector, in which a gripper of +1 is closed."""
    motion = (BRIDGE_SCALE * raw[..., :6]).clip(-BRIDGE_LIMIT, BRIDGE_LIMIT)
    return np.concatenate([motion, 1 - 2 * raw[..., 6:].round()], -1, dtype=np.float32)


def convert(kind: Kind, origin: str, actions: np.ndarray, where: str) -> tuple[Convention, np.ndarray]:
    """A source's actions `[rows, columns]` in the convention `kind`, if they can be brought to it."""
    width = actions.shape[1]
    if kind == "normalised":
        return Convention(kind=kind, width=width, origin=origin), actions
    if kind == "rt1":
        if width == 10 and origin in (NPZ, RT1_FIELDS) and not _is_mapped_bridge(actions):
            return Convention(kind=kind, width=10), actions
    elif origin == NPZ:
        if _is_mapped_bridge(actions):
            return Convention(kind=kind, width=7), actions[:, :7]
    elif _is_raw_bridge(actions, origin):
        return Convention(kind=kind, width=7), map_bridge(actions)
    wanted = {
        "rt1": "RT-1's ten columns with a relative gripper, from its RLDS release or from npz files",
        "bridge": "Bridge-V2's seven commands with a gripper from 0 to 1, or npz files of the mapped vector",
    }
    raise UserError(
        f"The actions in {where} ({origin}, {width} wide) are not in the convention {kind}, which takes "
        f"{wanted[kind]}. They cannot drive such a model. To train a new one on them, use "
        "--set data.actions=normalised."
    )


def statistics(actions: np.ndarray) -> list[list[float]]:
    """Each column's mean and standard deviation. A column that never changes is not scaled."""
    mean, std = actions.mean(0, np.float64), actions.std(0, np.float64)
    return [mean.tolist(), np.where(std > 1e-6 * np.abs(mean) + 1e-12, std, 1).tolist()]


def check_scale(known: np.ndarray, actions: np.ndarray, where: str) -> None:
    """Files of one format and width may still be in other units, which only their values can show."""
    spread = actions.std(0)
    ratios = (spread / known[1])[spread > 0]
    if len(ratios) and not 1 / SCALE_LIMIT < (ratio := np.median(ratios)) < SCALE_LIMIT:
        warn(f"The actions in {where} vary {ratio:.2g} times as much as in training. Are the units the same?")


def _mostly(holds: np.ndarray) -> bool:
    """A few odd rows in a large data set do not make it another convention."""
    return bool(holds.mean() > 0.99)


def _is_mapped_bridge(actions: np.ndarray) -> bool:
    """WorldGym's files pad the vector with three columns of zeros."""
    if actions.shape[1] not in (7, 10) or actions[:, 7:].any():
        return False
    return _mostly((np.abs(actions[:, 6]) == 1) & (np.abs(actions[:, :6]) <= BRIDGE_LIMIT + 1e-3).all(1))


def _is_raw_bridge(actions: np.ndarray, origin: str) -> bool:
    """No other robot is named, the gripper rounds to 0 or 1, and most steps are of centimetres."""
    if JOINED in origin:  # Such as Open X-Embodiment's release, whose columns come in another order.
        return False
    if actions.shape[1] != 7 or not any(word in origin.lower() for word in ("bridge", "widowx", "unnamed")):
        return False
    return _mostly(np.isin(actions[:, 6].round(), (0, 1))) and bool(np.median(np.abs(actions[:, :3])) < 0.05)
