"""Files as Windows saves them, the limits of docs/limits.md, and names that look like paths."""

import io
import json
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from t2i.helpers import pairs, png, task_for, train, write_files, write_shard
from world import kit

from priming.core import recipe_files
from priming.core.data import images
from priming.core.errors import UserError
from priming.core.recipe_files import override, read_recipe
from priming.imagenet.cli import RECIPES
from priming.t2i import tables
from priming.t2i.data import shards
from priming.t2i.data.folders import Folder
from priming.t2i.tables import MAX_CAPTION, read_prompts
from priming.t2i.text import TextSettings, Tokeniser
from priming.world.episodes import irasim, source, tfrecord, video
from priming.world.episodes.folder import open_folder
from priming.world.episodes.source import Damaged
from support import ROOT, run_tiny


def recipe(text):
    Path("r.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return read_recipe("r.toml", RECIPES)


@pytest.mark.parametrize(
    "path", [r"C:\Users\me", r"C:\data", r"D:\train", r"sets\new\birds", r"\\nas\files", "photos\\"]
)
@pytest.mark.parametrize(
    "line",
    ['data.path = "{}"', 'extends = "{}"', 'model.text.name = "{}"', 'data.mixture = [{{folder = "{}"}}]'],
)
def test_a_windows_path_in_double_quotes_is_explained(line, path):
    line = line.format(path)
    for read in (lambda: recipe(line), lambda: recipe(f"seed = 1\n{line}\n"), lambda: override({}, [line])):
        with pytest.raises(UserError, match="Windows path in single quotes"):
            read()


def test_backslashes_that_are_meant():
    table = recipe('description = "one\\ntwo"\na = \'D:\\train\'\nb = "D:\\\\train"\n')
    assert table == {"description": "one\ntwo", "a": r"D:\train", "b": r"D:\train"}
    assert override({}, [r"a=D:\train"]) == {"a": r"D:\train"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("extends = \u201ctiny\u201d", "curly quotes"),
        ("seed =\xa01", r"U\+00A0"),
        ("pretrain.optimiser.lr = 0,001", "decimal point"),
        pytest.param("#" * recipe_files.MAX_BYTES, "over the limit", id="large"),
    ],
)
def test_other_slips_in_a_recipe(line, message):
    with pytest.raises(UserError, match=message):
        recipe(f"# mine\n{line}\n")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", '\ufeffsep=;\r\nfile_name;text\r\nsub\\a.png;"café, ""hot"""\r\n;\r\n'),
        ("metadata.csv", 'file_name,text,,\rsub/a.png,"café, ""hot""",,\r'),
        ("metadata.tsv", 'File name\tText\r\n.\\sub\\a.png\t"café, ""hot"""\r\n'),
    ],
)
def test_tables_from_spreadsheets(tmp_path, name, content):
    folder = write_files(tmp_path / "data", {"sub/a.png": png(1), name: content})
    assert Folder(folder, False).captions == ['café, "hot"']


def test_a_windows_path_in_json_is_explained(tmp_path):
    files = {"sub/a.png": png(1), "metadata.jsonl": r'{"file_name": "sub\a.png", "text": "x"}'}
    with pytest.raises(UserError, match=r"Line 1 .* Write a path's"):
        Folder(write_files(tmp_path / "data", files), False)


def test_captions_that_are_not_utf8_are_all_counted(tmp_path):
    files = pairs(range(9)) | {f"00{n}.txt": "café".encode("cp1252") for n in range(7)}
    with pytest.raises(UserError, match=r"(?s)000.txt is not UTF-8 text. Save .*004.txt.* 2 more caption"):
        Folder(write_files(tmp_path / "data", files), False)


def test_a_split_reads_the_table_above_it(tmp_path, monkeypatch, capsys):
    rows = "file_name,text\ntrain/a.png,one\nval/a.png,two"
    data = write_files(tmp_path / "g", {"train/a.png": png(1), "val/a.png": png(2), "metadata.csv": rows})
    assert Folder(Path("g/val"), True).captions == ["two"]
    monkeypatch.chdir(data / "train")
    assert Folder(Path(), False).captions == ["one"] and not capsys.readouterr().err
    write_files(data, {"metadata.csv": "of something else", "val/a.txt": "its own"})
    assert Folder(data / "val", True).captions == ["its own"]


def test_a_split_column_as_people_type_it(tmp_path, capsys):
    rows = "file_name,text,split\n1.png,a,Train\n2.png,b,Val\n3.png,c,val\n4.png,d,holdout"
    data = write_files(tmp_path / "g", {f"{n}.png": png(n) for n in range(1, 5)} | {"metadata.csv": rows})
    assert [Folder(data, held_out).captions for held_out in (False, True)] == [["a", "d"], ["b", "c"]]
    assert "held out: holdout\n" in capsys.readouterr().err


def claiming(width, height):
    """A small PNG whose header gives another size."""
    header = b"IHDR" + struct.pack(">II", width, height) + png(0)[24:29]
    return png(0)[:12] + header + struct.pack(">I", zlib.crc32(header)) + png(0)[33:]


@pytest.mark.parametrize("pillows", [Image.MAX_IMAGE_PIXELS, None])
def test_too_many_pixels_are_refused_from_the_header(monkeypatch, pillows):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows)
    Path("scan").write_bytes(content := claiming(20_000, 20_000))
    assert images.looks_like_image("scan")
    for file in (content, Path("scan")):
        assert "over the limit of 178,956,970 pixels" in images.decode(file, 16).problem
    with pytest.raises(Damaged, match="over the limit of 67,108,864 pixels"):
        next(source.decode_images([claiming(8193, 8192)]))


def test_too_large_an_image_file(monkeypatch):
    monkeypatch.setattr(images, "MAX_BYTES", 10)
    Path("a.png").write_bytes(png(1))
    assert all("limit of 10 " in images.decode(file, 16).problem for file in (Path("a.png"), png(1)))


FORMS = {"p.txt": "{}\r\n", "p.csv": "prompt\n{}\n", "p.jsonl": '{{"prompt": "{}"}}'}


@pytest.mark.parametrize("name", FORMS)
def test_the_length_of_a_prompt(tmp_path, name):
    def read(length):
        return read_prompts(write_files(tmp_path, {name: FORMS[name].format("猫" * length)}) / name)

    assert len(*read(MAX_CAPTION)) == MAX_CAPTION
    for length in (MAX_CAPTION + 1, 2 * MAX_CAPTION):
        with pytest.raises(UserError, match=rf"ine \d of .*{name}.* over the limit of 100,000 characters"):
            read(length)


@pytest.mark.parametrize("length", [MAX_CAPTION + 1, 5 * MAX_CAPTION])
def test_the_length_of_a_caption(tmp_path, capsys, length):
    files = pairs([1, 2]) | {"001.txt": ("🐈" * MAX_CAPTION).encode("utf-8-sig"), "002.txt": b"x" * length}
    with pytest.raises(UserError, match=r"^\S*002.txt is over the limit"):
        Folder(write_files(tmp_path / "data", files), False)
    assert len(shards.open_shards(write_shard(tmp_path / "a.tar", files), False, 16, tmp_path)) == 1
    said = capsys.readouterr().err
    assert "1 samples are over the limit" in said and "'002.txt'" in said and "lack" not in said
    with pytest.raises(UserError, match="over the limit"):
        Tokeniser(TextSettings(name="bytes"))(["x" * length])


def test_the_size_of_a_shards_members_and_headers(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shards, "MAX_BYTES", 1000)
    shard = write_shard(tmp_path / "a.tar", pairs([1, 2]) | {"002.png": bytes(1001)})
    with tarfile.open(shard) as tar:
        tar.getmembers()
        end = tar.offset
    header = tarfile.TarInfo("long")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 2**50
    shard.write_bytes(shard.read_bytes()[:end] + header.tobuf(tarfile.GNU_FORMAT))
    assert len(shards.open_shards(shard, False, 16, tmp_path)) == 1
    said = capsys.readouterr().err
    assert "'002.png'" in said and "a header is over the limit" in said


def first_episode(root):
    return open_folder(root, None)[1].splits["train"][0]


def test_actions_are_refused_from_their_header(tmp_path):
    (tmp_path / "a.mp4").touch()
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 7)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("actions.npy", file.getvalue())
    with pytest.raises(Damaged, match=r"a\.npz has 28,000,000,000,000 bytes, over the limit"):
        first_episode(tmp_path).open()
    np.savez_compressed(tmp_path / "a.npz", actions=np.ones((5, 2)))
    assert first_episode(tmp_path).open().actions.shape == (5, 2)


def rlds_episode():
    frames, moves = kit.numbered(6)
    return {"action": moves, "observation/rgb": [*map(kit.png, frames)]}


def test_the_size_of_a_record_an_annotation_and_a_frame(tmp_path, monkeypatch):
    for module, limit in {tfrecord: "MAX_RECORD", irasim: "MAX_ACTIONS", video: "MAX_FRAME"}.items():
        monkeypatch.setattr(module, limit, 10)
    kit.write_rlds(tmp_path / "record", [[rlds_episode()]])
    write_files(tmp_path / "annotation", {"annotation/train/0.json": json.dumps({"action": [[0]]})})
    kit.write_pairs(tmp_path / "frame", [2])
    for what in ("record", "annotation", "frame"):
        with pytest.raises(Damaged, match=f"{what} .*over the limit of 10$"):
            list(first_episode(tmp_path / what).open().frames)


def test_the_manual_states_each_limit():
    page = (ROOT / "docs" / "limits.md").read_text(encoding="utf-8")
    counts = (images.MAX_PIXELS, source.MAX_FRAME, tables.MAX_CAPTION)
    sizes = (images.MAX_BYTES, shards.MAX_HEADER, tfrecord.MAX_RECORD, source.MAX_ACTIONS)
    assert all(f"{count:,}" in page for count in counts)
    for size in (*sizes, recipe_files.MAX_BYTES):
        assert (f"| {size >> 30} GiB" if size >> 30 else f"| {size >> 20} MiB") in page


@pytest.fixture
def names(tmp_path):
    """Names that would lead out of a folder, though never out of the test's own."""
    return ["x/../../../../up", "../../up", r"..\..\up", f"{tmp_path}/absolute", "..", "𠀀" * 300]


@pytest.fixture
def out(tmp_path):
    """An output folder. Nothing else may appear round it, except the test's `data` and `cache`."""
    yield (out := tmp_path / "a" / "b" / "c" / "out")
    written = [path for path in tmp_path.rglob("*") if path not in (out, *out.parents)]
    allowed = (out, tmp_path / "data", tmp_path / "cache")
    assert [path for path in written if not any(map(path.is_relative_to, allowed))] == []
    assert not any(path.is_symlink() for path in written)


def test_members_and_captions_stay_inside(tmp_path, names, out, priming):
    members = {
        f"{name}1.{end}": x for name in names for end, x in {"png": png(1), "txt": name.encode()}.items()
    }
    with tarfile.open(shard := write_shard(tmp_path / "data" / "a.tar", members), "a") as tar:
        for name, kind in {"soft.png": tarfile.SYMTYPE, "hard.png": tarfile.LNKTYPE}.items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, "../../up1.png"
            tar.addfile(link)
    settings = (f"data.cache={tmp_path / 'cache'}", "pretrain.steps=1", "posttrain.steps=0")
    assert len(task_for(*settings, data=shard).dataset) == 4  # The others are hidden files.
    run = train(out / "run", *settings, data=shard)
    prompts = [f"--prompt={name}" for name in names]
    priming("t2i", "sample", run, *prompts, "--num", len(names), "--out", out / "drawn")
    assert len(list((out / "drawn" / "images").iterdir())) == len(names)


def test_class_names_stay_inside(tmp_path, names, out, command):
    (data := tmp_path / "data").mkdir()
    cells = [{"bytes": png(1), "path": name} for name in names]
    parquet.write_table(pa.table({"image": cells, "label": names}), data / "a.parquet")
    settings = (f"data.cache={tmp_path / 'cache'}", "pretrain.steps=1", "posttrain.steps=0")
    run = run_tiny(out / "run", *settings, data=data)
    command("sample", run, "--num", len(names), "--out", out / "drawn")
    assert len(list((out / "drawn" / "images").iterdir())) == len(names)


def test_episode_names_stay_inside(tmp_path, out, priming):
    data = tmp_path / "data"
    kit.write_pairs(data / "train", [6])
    kit.write_pairs(data / "val", [5, 5], first=1)
    for number, name in {1: r"x\..\..\..\up", 2: "𠀀" * 60}.items():
        for file in data.glob(f"val/00{number}.*"):
            file.rename(file.with_stem(name))
    settings = (f"data.cache={tmp_path / 'cache'}", "pretrain.steps=1", "posttrain.steps=0")
    run = kit.train(out / "run", *settings, data=data)
    priming("world", "sample", run, "--num", 2, "--out", out / "drawn")
    assert len(list((out / "drawn" / "videos").iterdir())) == 2


def test_a_data_sets_description_cannot_name_a_file_elsewhere(tmp_path, names):
    for name in names[:5]:
        with pytest.raises(ValueError, match="outside"):
            source.inside(tmp_path / "data", name)
    root = kit.write_rlds(tmp_path / "data", [[rlds_episode()]], "../up")
    with pytest.raises(UserError, match="outside"):
        open_folder(root, None)
