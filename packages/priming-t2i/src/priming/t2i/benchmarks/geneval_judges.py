"""GenEval's two networks: Mask2Former finds the objects, and CLIP names their colours."""

from typing import get_args

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from priming.core.errors import UserError
from priming.core.features.clip import Clip
from priming.core.features.networks.base import Normalise
from priming.core.precision import full_precision
from priming.t2i.benchmarks.geneval_rules import OBJECTS, Colour, Detection
from priming.t2i.pretrained import load_whole

COLOURS = get_args(Colour)
WORDINGS = ("a photo of a {0} {1}", "a photo of a {0}-colored {1}", "a photo of a {0} object")
SIDE = 800
BEST = 100
GREY = 153


class Detector:
    """With mmdetection's steps around the network: transformers' own work at 384 px and merge masks."""

    def __init__(self, name: str, device: torch.device) -> None:
        from transformers import Mask2FormerForUniversalSegmentation

        self.network = load_whole(Mask2FormerForUniversalSegmentation, "detector", name).to(device)
        if (count := self.network.config.num_labels) != len(OBJECTS):
            raise UserError(
                f"{name} has {count} classes. GenEval needs the {len(OBJECTS)} of COCO's instances."
            )
        self.device, self.normalise = device, Normalise().to(device)

    @torch.no_grad()
    def __call__(self, image: np.ndarray) -> list[Detection]:
        """Of a square uint8 image `[side, side, 3]`."""
        pixels = torch.from_numpy(image).to(self.device).permute(2, 0, 1)[None] / 255
        with full_precision(self.device):
            output = self.network(self.normalise(F.interpolate(pixels, SIDE, mode="bilinear")))
        masks = F.interpolate(output.masks_queries_logits, SIDE, mode="bilinear")
        masks = F.interpolate(masks, image.shape[:2], mode="bilinear")
        return instances(output.class_queries_logits[0], masks[0])


def instances(class_logits: Tensor, mask_logits: Tensor) -> list[Detection]:
    """The likeliest (query, class) pairs with any pixels, best first, from logits at the image's size."""
    if not (class_logits.isfinite().all() and mask_logits.isfinite().all()):
        raise UserError("The detector's output is not finite, so there is no score.")
    chances, places = class_logits.softmax(1)[:, :-1].flatten().topk(BEST)
    masks = mask_logits > 0
    sureness = (mask_logits.sigmoid() * masks).sum((1, 2)) / (masks.sum((1, 2)) + 1e-6)
    scores, masks, found = chances * sureness[places // len(OBJECTS)], masks.cpu(), []
    for score, place in zip(scores.tolist(), places.tolist(), strict=True):
        mask = masks[place // len(OBJECTS)].numpy()
        rows, columns = np.flatnonzero(mask.any(1)).tolist(), np.flatnonzero(mask.any(0)).tolist()
        if rows:
            box = (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1)
            found.append(Detection(OBJECTS[place % len(OBJECTS)], score, box, mask))
    return sorted(found, key=lambda each: -each.score)


def cut_out(image: np.ndarray, detection: Detection) -> np.ndarray:
    """The object's box, grey outside its mask."""
    left, top, right, bottom = detection.box
    return np.where(detection.mask[..., None], image, np.uint8(GREY))[top:bottom, left:right]


class ColourNamer:
    def __init__(self, name: str, device: torch.device) -> None:
        self.clip, self.device = Clip(name).to(device), device
        self.vectors: dict[str, Tensor] = {}

    def __call__(self, image: np.ndarray, detection: Detection) -> str:
        from torchvision.transforms import functional as transforms  # type: ignore[import-untyped]

        picture = Image.fromarray(cut_out(image, detection))
        picture = transforms.resize(picture, self.clip.size, transforms.InterpolationMode.BICUBIC)
        square = transforms.to_tensor(transforms.center_crop(picture, self.clip.size))
        with full_precision(self.device):
            if (name := detection.name) not in self.vectors:
                texts = self.clip.texts(
                    [each.format(colour, name) for colour in COLOURS for each in WORDINGS]
                )
                self.vectors[name] = F.normalize(texts.unflatten(0, (len(COLOURS), -1)).mean(1))
            return COLOURS[
                int((self.clip.images(square[None].to(self.device)) @ self.vectors[name].T).argmax())
            ]
