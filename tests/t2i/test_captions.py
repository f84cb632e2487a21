"""Captioned data as people keep it, and the text encoder."""

import json
import runpy
import shutil
import unicodedata
from collections import Counter

import numpy as np
import pytest
import torch
from t2i.helpers import contents_of, pairs, png, task_for, write_files, write_shard

from priming.core.errors import UserError
from priming.core.recipe_files import without_paths
from priming.core.train.loop import describe
from priming.t2i.data.garments import WITHHELD
from priming.t2i.model import TextModel
from priming.t2i.tables import read_prompts
from priming.t2i.text import FLAN, TextEncoder, TextSettings
from support import ROOT

T5 = "google/flan-t5-small"
CAPTIONS = ['a "red", hat', "猫 🐈", "кот; قطة"]
IMAGES = {"a.png": png(1), "sub/é b.png": png(2), "c.png": png(3)}


def named(shades, word="shade"):
    return [(f"{word} {shade}", shade) for shade in shades]


def test_uneven_shards_and_their_splits(tmp_path):
    for name, shades in {"train-0": [1], "train-1": range(2, 9), "train-2": [], "val-0": [20, 21]}.items():
        write_shard(
            tmp_path / "data" / f"{name}.tar", pairs(shades) | {"x.json": b"{}", "._001.png": b"litter"}
        )
    task = task_for(data=tmp_path / "data")
    assert contents_of(task.dataset) == named(range(1, 9))
    held_out = task.open_dataset(held_out=True)
    assert held_out.held_out and contents_of(held_out) == named([20, 21])
    assert contents_of(task_for(data=tmp_path / "data" / "val-0.tar").dataset) == named([20, 21])


def test_faulty_shards_keep_their_whole_pairs(tmp_path, capsys):
    faulty = {"002.png": b"not an image", "003.txt": b"caf\xe9", "lone.png": png(9), "004.txt": b" "}
    write_shard(tmp_path / "data" / "a.tar", pairs(range(1, 6)) | faulty)
    cut = write_shard(tmp_path / "data" / "b.tar", pairs([6, 7]))
    cut.write_bytes(cut.read_bytes()[:2600])
    for _ in range(2):  # The second time, from the stored index.
        assert contents_of(task_for(data=tmp_path / "data").dataset) == named([1, 5, 5, 6])
        said = capsys.readouterr().err
        assert "3 samples lack" in said and "b.tar: it is cut off" in said and "'shade 2'" in said


def test_an_archive_among_images_is_not_the_data(tmp_path):
    write_shard(write_files(tmp_path / "data", pairs(range(10))) / "backup.tar", pairs([99]))
    assert contents_of(task_for(data=tmp_path / "data").dataset) == named(range(10))


def test_a_set_of_unreadable_images_is_an_error(tmp_path):
    shard = write_shard(tmp_path / "a.tar", {"1.png": b"no", "1.txt": b"one"})
    with pytest.raises(UserError, match="cannot be read"):
        contents_of(task_for(data=shard).dataset)


@pytest.mark.parametrize("write", [lambda path, files: write_shard(path / "a.tar", files), write_files])
def test_data_is_known_by_its_content(tmp_path, write):
    def fingerprint(name, files):
        write(tmp_path / name, files)
        return task_for(data=tmp_path / name).dataset.fingerprint

    first = fingerprint("a", pairs([1, 2]))
    assert fingerprint("b", pairs([1, 2])) == first
    assert fingerprint("a", pairs([1, 2]) | {"001.txt": b"other"}) != first
    assert fingerprint("b", pairs([1, 2]) | {"001.png": png(7)}) != first


def table(delimiter, end):
    rows = zip(IMAGES, CAPTIONS, strict=True)
    return end.join(delimiter.join([name, '"' + text.replace('"', '""') + '"']) for name, text in rows)


LAYOUTS = {
    "txt": {"a.txt": f"\ufeff{CAPTIONS[0]}\r\n", "sub/é b.txt": CAPTIONS[1], "c.png.txt": CAPTIONS[2]},
    "csv": {"metadata.csv": "file_name,text\n" + table(",", "\n")},
    "spreadsheet": {
        "Metadata.CSV": "\ufeffMy pictures;\r\n;\r\nFile Name; Caption ;\r\n"
        + unicodedata.normalize("NFD", table(";", "\r\n;\r\n")).replace("/", "\\")
    },
    "jsonl": {
        "metadata.jsonl": "\ufeff"
        + "".join(
            json.dumps({"file_name": f"./{n}", "prompt": t}) + "\r\n\r\n"
            for n, t in zip(IMAGES, CAPTIONS, strict=True)
        )
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_folders(tmp_path, layout):
    folder = write_files(tmp_path / "data", IMAGES | LAYOUTS[layout])
    assert set(contents_of(task_for(data=folder).dataset)) == set(zip(CAPTIONS, [1, 2, 3], strict=True))


def test_one_table_for_two_splits(tmp_path, capsys):
    rows = (
        "file_name,text\ntrain/a.png,one\ntrain/a.png,uno\nval/b.png,two\n../secret.png,no\ntrain/gone.png,no"
    )
    images = {"train/a.png": png(1), "train/bare.png": png(5), "val/b.png": png(2), "../secret.png": png(9)}
    task = task_for(data=write_files(tmp_path / "data", images | {"metadata.csv": rows}))
    assert contents_of(task.dataset) == [("one", 1), ("uno", 1)]
    said = capsys.readouterr().err
    assert "train/gone.png" in said and "1 of 2 images have no caption" in said
    assert contents_of(task.open_dataset(held_out=True)) == [("two", 2)]


@pytest.mark.parametrize(
    ("first", "second", "column"),
    [("train/", "dev/", ","), ("images/", "test/", ","), ("", "val/", ","), ("", "", "train,Validation")],
)
def test_other_ways_to_hold_images_out(tmp_path, first, second, column):
    rows = "file_name,text,split\n{}a.png,one,{}\n{}b.png,two,{}"
    rows = rows.format(first, column.split(",")[0], second, column.split(",")[1])
    files = {f"{first}a.png": png(1), f"{second}b.png": png(2), "metadata.csv": rows}
    task = task_for(data=write_files(tmp_path / "data", files))
    assert contents_of(task.dataset) == [("one", 1)]
    assert contents_of(held := task.open_dataset(held_out=True)) == [("two", 2)] and held.held_out


def test_a_model_names_no_folder(tmp_path):
    folder = write_files(tmp_path / "t5", {"config.json": "{}"})
    task = task_for(f"model.text={{name='{folder}',width=8}}", f"evaluate.clip=local-dir:{tmp_path}")
    assert str(tmp_path) not in str(without_paths(task.recipe.to_table()))
    assert task.recipe.model.text.source == str(folder)
    (folder / "config.json").write_text("{ }")
    with pytest.raises(UserError, match="moved or changed"):
        _ = task.recipe.model.text.source


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has a caption"),
        ({"a.txt": "café".encode("cp1252")}, "a.txt is not UTF-8"),
        ({"metadata.csv": "file_name,text\na.png,x".encode("utf-16")}, "not UTF-8"),
        ({"metadata.csv": "name,label\na.png,x"}, "needs a header row"),
        ({"metadata.csv": "file_name,text\na.png,red, round"}, "Line 2 .* 3 cells"),
        ({"metadata.csv": 'file_name,text\na.png,"open\nc.png,x'}, "Check its quotes"),
        ({"metadata.jsonl": '{"file_name": "a.png", "text": ["x"]}'}, "must be one text"),
        ({"metadata.jsonl": '{"file_name": "a.png"'}, "Line 1 .* not a whole JSON object"),
    ],
)
def test_faulty_folders(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        task_for(data=write_files(tmp_path / "data", IMAGES | files)).open_dataset(held_out=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\ufeffa cat, asleep\r\n\r\n 猫 \r"),
        ("p.csv", 'id;Prompt\r\n1;a cat, asleep\r\n2;"猫"\r\n'),
        ("p.csv", 'prompt\n"a cat, asleep"\n猫\n'),
        ("p.jsonl", '{"prompt": "a cat, asleep"}\n{"text": "\\u732b"}'),
    ],
)
def test_files_of_prompts(tmp_path, name, content):
    assert read_prompts(write_files(tmp_path, {name: content}) / name) == ["a cat, asleep", "猫"]


def test_a_mixture_draws_by_weight(tmp_path):
    write_shard(tmp_path / "data" / "many" / "0.tar", pairs(range(50), "many"))
    write_files(tmp_path / "data" / "few", pairs([100, 101], "few"))
    mixture = 'data.mixture=[{folder="many", weight=1}, {folder="few", weight=3}]'
    counts = Counter(contents_of(task_for(mixture, "data.draws=1000", data=tmp_path / "data").dataset))
    assert set(counts) == {*named(range(50), "many"), *named([100, 101], "few")}
    assert counts["few 100", 100] == pytest.approx(375, abs=25)
    shutil.rmtree(tmp_path / "data" / "few")
    with pytest.raises(UserError, match="few does not exist"):
        task_for(mixture, data=tmp_path / "data").open_dataset(held_out=False)


@pytest.mark.parametrize(("merge", "images"), [("true", 2), ("false", 1)])
def test_equal_captions_are_one_group_if_asked(tmp_path, merge, images):
    folder = write_files(tmp_path / "data", pairs([1, 2]) | {"001.txt": "same", "002.txt": "same"})
    drawn = task_for(f"data.merge_captions={merge}", data=folder).dataset.draw_groups((0,), 2, 4)
    assert [len(set(row)) for row in drawn] == [images] * 2 and set(drawn.ravel()) == {0, 1}


def test_the_demo_withholds_combinations():
    task = task_for()
    seen, tested = ({*x.captions(x.distinct[0])} for x in (task.dataset, task.open_dataset(held_out=True)))
    for colour, garment in WITHHELD:
        assert f"a {colour} {garment}" in tested and not any(f"{colour} {garment}" in text for text in seen)


def test_flan_t5(capsys):
    from transformers import AutoTokenizer, T5EncoderModel

    encoder = TextEncoder(TextSettings(name=T5, length=10))
    captions = ["a photo of a cat", "", "one red and two green parrots " * 5, "猫"]
    tokens, mask = encoder.tokenise(captions)
    assert tokens[0][mask[0]].tolist() == [3, 9, 1202, 13, 3, 9, 1712, 1]
    theirs = AutoTokenizer.from_pretrained(T5)(
        captions, padding=True, truncation=True, max_length=10, return_tensors="pt"
    )
    assert torch.equal(tokens, theirs.input_ids) and torch.equal(mask.long(), theirs.attention_mask)
    network = T5EncoderModel.from_pretrained(T5)
    torch.testing.assert_close(encoder(tokens, mask)[mask], network(**theirs).last_hidden_state[mask])
    assert encoder(tokens, torch.zeros_like(mask)).isfinite().all()
    assert FLAN[T5][:4] == tuple(getattr(network.config, key) for key in FLAN[T5]._fields[:4])
    encoder.tokenise.survey(captions, "captions")
    said = capsys.readouterr().err
    assert "1 of 4 captions are cut to 10 tokens" in said and "1 of 4 captions have letters" in said


def test_embeddings_are_computed_once(tmp_path, monkeypatch):
    folder = write_files(
        tmp_path / "data", pairs([1, 2, 3]) | {"002.txt": "a much longer caption than those"}
    )
    stored, plain = (task_for(f"model.text.name={T5}", f"data.text_cache={gb}", data=folder) for gb in (1, 0))
    model, rows = TextModel(describe(stored)), np.array([2, 1, 0, 1])
    (got, mask), (want, same) = (model.embed(task.dataset.conditions(rows)) for task in (stored, plain))
    assert plain.dataset.embeddings is None and torch.equal(mask, same)
    torch.testing.assert_close(got[mask], want[mask], rtol=1e-3, atol=1e-4)
    monkeypatch.setattr(TextEncoder, "forward", None)
    again = task_for(f"model.text.name={T5}", data=folder).dataset
    assert torch.equal(model.embed(again.conditions(rows))[0], got)


def test_packing_the_published_mixture(tmp_path):
    import pyarrow as pa
    from pyarrow import parquet

    tool, source = runpy.run_path(str(ROOT / "tools" / "pack_mixture.py")), tmp_path / "published"
    write_shard(source / "text_to_image_part_0.tar", {f"./image/{n}.png": png(n) for n in (1, 2, 3)})
    rows = [{"output_image": f"image/{n}.png", "input_prompt": t} for n, t in [(2, "two"), (3, "x" * 256)]]
    (source / "text_to_image.json").write_text(json.dumps(rows))
    images = [{"bytes": png(n)} for n in (4, 5)]
    table = pa.table({"image": images, "caption": ["four", None], "synthetic_caption": ["no", "five"]})
    parquet.write_table(table, source / "0.parquet")
    tool["sharegpt4o"](source, tmp_path / "a", "bytes")
    tool["dalle3"](source, tmp_path / "b")
    assert contents_of(task_for(data=tmp_path / "a").dataset) == [("two", 2)]
    assert contents_of(task_for(data=tmp_path / "b").dataset) == [("four", 4), ("five", 5)]
