"""The base of every group of settings, and defaults that the command line needs without torch."""

from pydantic import BaseModel, ConfigDict

CLIP = "hf-hub:timm/vit_large_patch14_clip_224.openai"


class Settings(BaseModel):
    """Frozen, checked settings that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
