"""The networks that answer DPG-Bench's questions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from PIL import Image

from priming.core.errors import UserError
from priming.core.precision import full_precision
from priming.core.storage import load_foreign
from priming.t2i.pretrained import load_whole, loading

MPLUG = "iic/mplug_visual-question-answering_coco_large_en"
ROLE = "question answerer"


class Answerer(Protocol):
    name: str
    official: bool
    """Whether this is the benchmark's own judge."""

    def __call__(self, image: Image.Image, questions: Sequence[str]) -> list[str]: ...


class Mplug:
    """mPLUG-large, through ModelScope's model class. Its pipeline would need fairseq and decord."""

    official = True

    def __init__(self, folder: str, device: torch.device) -> None:
        try:
            from modelscope import snapshot_download  # type: ignore[import-not-found]
            from modelscope.models.multi_modal.mplug import MPlug  # type: ignore[import-not-found]
        except ImportError as error:
            raise UserError(
                f"DPG-Bench's judge, mPLUG, cannot be imported ({error}). It needs: "
                'pip install "modelscope[framework]" "transformers<5"'
            ) from None
        import yaml  # type: ignore[import-untyped]
        from open_clip import image_transform

        self.name, self.device = f"mPLUG in {folder}" if folder else MPLUG, device
        with loading(ROLE, self.name):
            path = Path(folder or snapshot_download(MPLUG)).expanduser()
            # Its own readers would run any code in these files, and would not notice missing weights.
            yaml.safe_load((path / "config.yaml").read_bytes())
            self.network = MPlug.from_pretrained(
                str(path), "visual-question-answering", load_checkpoint=False
            )
        stored = load_foreign(path / "pytorch_model.bin")
        stored = stored.get("model", stored)
        stored = {name.replace("model.", ""): x for name, x in stored.get("module", stored).items()}
        with loading(ROLE, self.name):
            self.network.load_state_dict(stored, strict=False)
        used = [name for name, _ in self.network.named_parameters() if not name.split(".")[0].endswith("_m")]
        if missing := [name for name in used if name not in stored]:  # `_m` are training's momentum copies.
            raise UserError(
                f"{path} is not a whole mPLUG: it lacks {len(missing)} tensors, such as {missing[0]}."
            )
        self.network.float().to(device).eval()
        self.transform = image_transform(self.network.config.image_res, is_train=False, resize_mode="squash")

    @torch.no_grad()
    def __call__(self, image: Image.Image, questions: Sequence[str]) -> list[str]:
        pixels, words, answers = self.transform(image)[None].to(self.device), self.network.tokenizer, []
        for question in questions:
            tokens = words(
                question.lower(), padding="max_length", truncation=True, max_length=25, return_tensors="pt"
            )
            with full_precision(self.device):
                ids, _ = self.network(pixels, tokens.to(self.device), train=False)
            answers.append(words.decode(ids[0][0], skip_special_tokens=True).strip())
        return answers


class Blip:
    """A stand-in that transformers has, such as `Salesforce/blip-vqa-base`."""

    official = False

    def __init__(self, name: str, device: torch.device) -> None:
        from transformers import BlipForQuestionAnswering, BlipProcessor

        self.name, self.device = name, device
        self.network = load_whole(BlipForQuestionAnswering, ROLE, name).to(device)
        with loading(ROLE, name):
            self.processor = BlipProcessor.from_pretrained(name)

    @torch.no_grad()
    def __call__(self, image: Image.Image, questions: Sequence[str]) -> list[str]:
        """The image is encoded once. Questions go singly, since the library's decoder would read padding."""
        network, text, answers = self.network, self.network.config.text_config, []
        pixels = self.processor(images=image, return_tensors="pt").pixel_values.to(self.device)
        seen = network.vision_model(pixels)[0]
        for question in questions:
            ids = self.processor(text=question, truncation=True, return_tensors="pt").input_ids.to(
                self.device
            )
            answer = network.text_decoder.generate(
                input_ids=ids.new_full((1, 1), text.bos_token_id),
                encoder_hidden_states=network.text_encoder(ids, encoder_hidden_states=seen)[0],
                eos_token_id=text.sep_token_id,
                pad_token_id=text.pad_token_id,
                max_new_tokens=8,
            )
            answers.append(self.processor.decode(answer[0], skip_special_tokens=True).strip())
        return answers


def load_answerer(name: str, device: torch.device) -> Answerer:
    kind, _, folder = name.partition(":")
    return Mplug(folder, device) if kind == "mplug" else Blip(name, device)
