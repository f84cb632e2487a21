"""The paper's frozen networks that timm does not supply as they are needed."""

from priming.core.features.networks.base import Network
from priming.core.features.networks.convnext import ConvNeXt, PooledConvNeXt
from priming.core.features.networks.inception import Inception
from priming.core.features.networks.lpips import AlexLpips, Lpips
from priming.core.features.networks.resnet_mae import ResNetMae

NETWORKS: dict[str, type[Network]] = {
    "resnet-mae": ResNetMae,
    "convnext-v2": ConvNeXt,
    "convnext-v2-pooled": PooledConvNeXt,
    "inception": Inception,
    "lpips": Lpips,
    "lpips-alex": AlexLpips,
}
"""By the name that a recipe gives them."""
