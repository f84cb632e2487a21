"""Objectives, corruptions and encoders that other packages add.

A recipe can name only what an installed package has registered, and never a module. A model carries its
recipe, so its author could otherwise choose what is imported.
"""

from importlib.metadata import entry_points
from typing import Any, Literal, TypeVar

from priming.core.errors import UserError
from priming.core.settings import Settings

GROUP = "priming.plugins"
PREFIX = "plugin:"
"""Starts the name of an encoder that is one."""
Part = TypeVar("Part")


class Plugin(Settings):
    """Nothing is imported until `build`, so a model that was trained with one opens without it."""

    kind: Literal["plugin"] = "plugin"
    name: str
    options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)

    def build(self, base: type[Part]) -> Part:
        """Call what is registered under the name, with the options."""
        known = entry_points(group=GROUP)
        if self.name not in known.names:
            names = ", ".join(sorted(known.names)) or "none"
            raise UserError(f"No installed package has the plug-in {self.name!r}. Installed: {names}.")
        try:
            part = known[self.name].load()(**self.options)
        except Exception as error:  # It is anyone's code.
            raise UserError(f"The plug-in {self.name} cannot be built: {error}") from error
        if not isinstance(part, base):
            raise UserError(f"The plug-in {self.name} gives a {type(part).__name__}, not a {base.__name__}.")
        return part
