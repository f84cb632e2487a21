"""GenEval and DPG-Bench, against the reference scorers' outputs."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

import priming.t2i
from priming.core.distributed import pick_device
from priming.core.errors import UserError
from priming.core.pictures import to_bytes
from priming.t2i.benchmarks import dpg, dpg_rules, geneval, geneval_judges, geneval_rules
from priming.t2i.benchmarks.geneval_rules import OBJECTS, Detection, Prompt
from support import contents, shared

KITES = {"tag": "colors", "include": [{"class": "kite", "count": 1, "color": "red"}], "prompt": "a red kite"}


def test_geneval_verdicts():
    golden, verdicts = json.loads(shared("golden/t2i/geneval_cases.json").read_text()), []
    for case in golden["cases"]:
        prompt = Prompt.model_validate(case["metadata"])
        found = [Detection(d["class"], d["score"], tuple(d["box"]), d["color"]) for d in case["detections"]]
        kept = geneval_rules.confident(found, prompt.tag)
        assert {name: len(each) for name, each in kept.items()} == case["kept"], case["note"]
        verdicts.append((prompt, geneval_rules.fault(prompt, found, lambda each: each.mask) is None))
        assert verdicts[-1][1] == case["correct"], case["note"]
    for name, value in geneval_rules.summarise(verdicts).items():
        assert value == pytest.approx(golden["summary"][name], abs=1e-9)


def test_geneval_detections(device):
    golden = load_file(shared("golden/t2i/geneval_detect.safetensors"))
    found = geneval_judges.instances(golden["class_logits"].to(device), golden["mask_logits"].to(device))
    assert [OBJECTS.index(each.name) for each in found] == golden["labels"].tolist()
    assert [list(each.box) for each in found] == golden["boxes"].tolist()
    assert [each.score for each in found] == pytest.approx(golden["scores"].tolist(), abs=1e-5)
    assert np.array_equal(geneval_judges.cut_out(golden["image"].numpy(), found[0]), golden["crop0"])


def test_the_published_prompts_are_recognised():
    assert shared("data/benchmarks/geneval_object_names.txt").read_text().split("\n")[:80] == OBJECTS
    lines = geneval.read_metadata(shared("data/benchmarks/geneval_metadata.jsonl"))
    assert len(lines) == 553 and geneval.identity(prompt for _, prompt in lines) == geneval.COMPLETE
    items = dpg.read_items(shared("data/benchmarks/dpg_prompts.jsonl"))
    assert len(items) == 1065 and dpg.digest(" ".join(sorted(items)).encode()) == dpg.COMPLETE


def test_the_detector_is_whole_or_an_error(tmp_path, monkeypatch, device):
    from safetensors.torch import save_file
    from transformers import Mask2FormerConfig, Mask2FormerForUniversalSegmentation, SwinConfig

    stages = [f"stage{n}" for n in range(1, 5)]
    backbone = SwinConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_features=stages)
    sizes = dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward"], 32)
    config = Mask2FormerConfig(
        backbone_config=backbone, encoder_layers=1, decoder_layers=2, num_labels=80, **sizes
    )
    Mask2FormerForUniversalSegmentation(config).save_pretrained("detector")
    monkeypatch.setattr(geneval_judges, "SIDE", 128)
    found = geneval_judges.Detector("detector", device)(
        np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    )
    assert found and all(each.mask.shape == (24, 24) and 0 < each.score < 1 for each in found)
    tensors = {name: x.clone() for name, x in load_file("detector/model.safetensors").items()}
    del tensors["class_predictor.weight"]
    save_file(tensors, "detector/model.safetensors")
    with pytest.raises(UserError, match="not a whole detector"):
        geneval_judges.Detector("detector", device)


def test_geneval_from_prompts_to_a_score(t2i, tiny_run, monkeypatch):
    lines = [KITES | {"prompt": f"kite {n}"} for n in range(17)] + [KITES | {"tag": "other", "extra": "é"}]
    Path("prompts.jsonl").write_text("\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    command = ["geneval", tiny_run, "--prompts=prompts.jsonl", "--out=out"]
    Path("empty").mkdir()
    assert "--no-score" in t2i(*command, "--detector=empty", status=1).err and not Path("out").exists()
    t2i(*command, "--no-score")
    assert json.loads(Path("out/00017/metadata.jsonl").read_text()) == lines[17]
    assert sorted(f.name for f in Path("out/00017/samples").iterdir()) == [f"0000{n}.png" for n in range(4)]
    whole = contents(Path("out"))
    shutil.rmtree("out/00017")
    t2i(*command, "--no-score")
    assert contents(Path("out")) == whole

    Image.new("RGB", (16, 16), "red").save("out/00017/samples/00002.png")
    kite = Detection("kite", 0.5, (0, 0, 4, 4))
    monkeypatch.setattr(geneval, "Detector", lambda *_: lambda image: [kite])
    monkeypatch.setattr(geneval, "ColourNamer", lambda *_: lambda x, _: "blue" if x[..., 1:].any() else "red")
    result = json.loads(t2i("geneval", "out", "--json").out)
    assert "geneval" not in result["metrics"] and result["metrics"]["stand_in"] == (0 + 1 / 4) / 2
    assert result["faults"]["00000/samples/00000.png"] == "the kite is blue, not red"


@pytest.mark.parametrize(
    ("run", "skip", "images"),
    [("official", True, 4), ("first_row_kept", False, 4), ("official_one_image", True, 1)],
)
def test_dpg_scores(run, skip, images):
    golden = json.loads(shared("golden/t2i/dpg_cases.json").read_text())
    items, want = (
        dpg_rules.read_questions(shared("golden/t2i/dpg_questions.csv"), skip),
        golden["expected"][run],
    )
    answers = {
        item: [
            [each[str(question.number)] for question in questions]
            for each in golden["answers"][item][:images]
        ]
        for item, questions in items.items()
    }
    got = dpg_rules.summarise(items, answers)
    assert sorted(got.pop("dropped")) == want["dropped"]
    want["items"] = {item: each["score"] for item, each in want["items"].items()}
    for name, value in got.items():
        assert value == pytest.approx(want[name], abs=1e-9)


def test_dpg_from_questions_to_a_score(t2i, tiny_run, monkeypatch):
    questions = shared("golden/t2i/dpg_questions.csv")
    golden, items = json.loads(shared("golden/t2i/dpg_cases.json").read_text()), dpg.read_items(questions)
    command = ["dpg", tiny_run, "--questions", questions, "--out=out"]
    monkeypatch.setitem(sys.modules, "modelscope", None)
    assert "modelscope" in t2i(*command, status=1).err and not Path("out").exists()
    t2i(*command, "--no-score")
    assert sorted(file.name for file in Path("out/images").iterdir()) == sorted(
        f"{item}.png" for item in items
    )
    device = pick_device()
    images = to_bytes(priming.t2i.load(tiny_run, device=device).sample(items["first"], num=4)).cpu()
    top_right = np.array(Image.open("out/images/first.png"))[:16, 16:]
    assert np.abs(top_right.astype(int) - images[1].permute(1, 2, 0).numpy()).max() <= 1

    for item in items:  # Each quadrant's shade is its number.
        Image.fromarray(np.kron([[0, 1], [2, 3]], np.ones((4, 4))).astype(np.uint8)).save(
            f"out/images/{item}.png"
        )
    known = {
        q.text: (item, q.number) for item, x in dpg_rules.read_questions(questions, True).items() for q in x
    }

    class Recorded:
        name, official = "recorded answers", True

        def __call__(self, image, texts):
            quadrant = image.getpixel((0, 0))[0]
            return [golden["answers"][known[text][0]][quadrant][str(known[text][1])] for text in texts]

    monkeypatch.setattr(dpg, "load_answerer", lambda *_: Recorded())
    result = json.loads(t2i("dpg", "out", "--questions", questions, "--json").out)
    assert result["metrics"]["stand_in"] == pytest.approx(golden["expected"]["official"]["score"])
    assert result["judges"] == {"answerer": "recorded answers"} and "missingparent" in result["note"]
    Path("out/images/293.png").unlink()
    assert "lacks 1 of 20 grids" in t2i("dpg", "out", "--questions", questions, status=1).err


def test_an_item_cannot_name_a_file_elsewhere(t2i, tiny_run):
    Path("p.jsonl").write_text('{"item_id": "../x", "prompt": "a cat"}')
    assert "cannot be the name" in t2i("dpg", tiny_run, "--prompts=p.jsonl", "--no-score", status=1).err


def test_a_folder_of_other_files_is_left_alone(t2i, tiny_run):
    Path("p.jsonl").write_text(json.dumps(KITES))
    Path("out/00000").mkdir(parents=True)
    assert (
        "not empty" in t2i("geneval", tiny_run, "--prompts=p.jsonl", "--no-score", "--out=out", status=1).err
    )
