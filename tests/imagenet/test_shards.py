"""ImageNet as people have it."""

import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from priming.core.data import image_cache
from priming.core.errors import UserError
from priming.imagenet import folders, names
from priming.imagenet.data import open_images
from support import write_images

COUNTS = {"cat": 3, "dog": 4}


def read(path, held_out=False):
    return open_images(path, 16, held_out, None)


def write_shard(path, images, labels, classes=None, column="image"):
    table = pa.table({column: images} | ({} if labels is None else {"label": labels}))
    if classes:
        features = {"label": {"_type": "ClassLabel", "names": classes}, column: {"_type": "Image"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        return parquet.write_table(table, path, row_group_size=2)
    with (pa.ipc.new_file if "feather" in path.name else pa.ipc.new_stream)(path, table.schema) as writer:
        writer.write_table(table, 2)


@pytest.fixture
def files(tmp_path):
    return sorted(write_images(tmp_path / "folder", COUNTS).rglob("*.png"))


FORMS = {
    "struct": lambda file: {"bytes": file.read_bytes(), "path": file.name},
    "binary": lambda file: file.read_bytes(),
    "pixels": lambda file: np.asarray(Image.open(file)).tolist(),
    "planes": lambda file: np.asarray(Image.open(file)).transpose(2, 0, 1).tolist(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("suffix", [".parquet", ".arrow", "-feather.arrow"])
def test_shards_give_what_the_folder_does(tmp_path, files, suffix, form):
    images, labels = [FORMS[form](file) for file in files], [0] * 3 + [1] * 4
    for index, part in enumerate([slice(5), slice(5, None)]):
        write_shard(
            tmp_path / f"hub/data/train-0000{index}-of-00002{suffix}", images[part], labels[part], [*COUNTS]
        )
    assert read(tmp_path / "hub").fingerprint == read(tmp_path / "folder").fingerprint


@pytest.mark.parametrize(
    "layout",
    [
        ("data/train-0.parquet", "data/validation-0.parquet", "data/test-0.parquet"),
        ("data-00000-of-00001.arrow", "val/data-00000-of-00001.arrow", "cache-4f2a.arrow"),
        ("train/data-0.arrow", "test/data-0.arrow", ".cache/x.arrow"),
    ],
)
def test_splits_stay_apart(tmp_path, files, layout):
    for count, name in zip((4, 2, 1), layout, strict=True):
        write_shard(tmp_path / "hub" / name, [file.read_bytes() for file in files[:count]], ["a"] * count)
    training, held_out = read(tmp_path / "hub"), read(tmp_path / "hub", True)
    assert (len(training), training.held_out, len(held_out), held_out.held_out) == (4, False, 2, True)


def test_odd_rows_and_odd_shards(tmp_path, files, capsys):
    images = [file.read_bytes() for file in files[:4]] + [b"broken", None]
    write_shard(shard := tmp_path / "hub/a-00000-of-00003.parquet", images, [10, 2, -1, None, 2, 2])
    found, message = read(tmp_path / "hub"), capsys.readouterr().err
    assert (found.classes, found.groups.tolist()) == (["2", "10"], [1, 0])
    assert (
        "Only 1 of 3 shards" in message and "2 rows" in message and "row 4" in message and "row 5" in message
    )
    write_shard(shard, images[:4], None)
    assert read(shard).classes == ["all"]
    write_shard(tmp_path / "hub/other/b.parquet", images, None)
    with pytest.raises(UserError, match="shards in both"):
        read(tmp_path / "hub")
    shard.write_bytes(shard.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"of-00003\.parquet is damaged"):
        read(shard)


def test_a_table_of_file_names_is_not_a_shard(tmp_path, files):
    write_shard(tmp_path / "folder/metadata.parquet", ["cat/0.png"], [0])
    assert read(tmp_path / "folder").classes == [*COUNTS]


def test_stray_shards_leave_a_folder_of_images_as_it_was(tmp_path, files):
    folder = write_images(tmp_path / "folder", {"more": 3})
    before = read(folder).fingerprint
    write_shard(folder / "cat/extra.parquet", [files[0].read_bytes()], [0])
    assert read(folder).fingerprint == before
    (folder / "notes.parquet").write_text("a pointer to a file that was never fetched")
    assert read(folder).fingerprint == before


def test_only_the_training_split_trains(tmp_path, files, capsys):
    write_images(tmp_path / "hub", {"": 1})
    for name, count in {"train": 4, "dev": 2, "extra": 1}.items():
        write_shard(tmp_path / f"hub/data/{name}-0.parquet", [files[0].read_bytes()] * count, [0] * count)
    assert [len(read(tmp_path / "hub", held_out)) for held_out in (False, True)] == [4, 2]
    assert "extra-0.parquet" in capsys.readouterr().err


def test_shards_of_paths_are_refused(tmp_path, files):
    write_shard(tmp_path / "hub/a.parquet", [{"bytes": None, "path": str(files[0])}], [0])
    with pytest.raises(UserError, match="save_to_disk"):
        read(tmp_path / "hub")


def test_prepare_resumes(tmp_path, files, command, monkeypatch):
    for index in range(2):
        write_shard(tmp_path / f"hub/{index}.parquet", [file.read_bytes() for file in files], [index] * 7)
    (tmp_path / "hub/1.parquet").rename("later")
    assert "Ready: 7 samples" in command("prepare", "--data=hub").err
    (tmp_path / "later").rename("hub/1.parquet")
    decoded, decode = [], image_cache.decode
    monkeypatch.setattr(image_cache, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    assert "Ready: 14 samples" in command("prepare", "--data=hub").err and len(decoded) == 7


def test_the_hubs_names_are_the_folders_ids(tmp_path, files):
    words = [", ".join(names.words(wnid)) for wnid in names.imagenet_classes()]
    write_shard(tmp_path / "hub/train.parquet", [files[0].read_bytes()] * 3, [517, 1, 134], words, "jpg")
    assert read(tmp_path / "hub").classes == ["n01443537", "n02012849", "n03126707"]


def test_classes_answer_to_their_words():
    classes = names.imagenet_classes()
    wanted = ["Goldfish", "carassius auratus", "n01443537", "goldfish, Carassius auratus", "golden_retriever"]
    assert [names.find(text, classes) for text in wanted] == [1, 1, 1, 1, 207]
    with pytest.raises(UserError, match=r"more than one class.*n03710637.*n03710721"):
        names.find("maillot", classes)
    with pytest.raises(UserError, match="Did you mean goldfish"):
        names.find("goldfsh", classes)


def test_the_challenges_own_download(tmp_path):
    root = "ILSVRC/Data/CLS-LOC"
    write_images(
        tmp_path, {f"{root}/train/n01440764": 2, f"{root}/val": 3, f"{root}/test": 1, "ILSVRC/Annotations": 0}
    )
    assert read(tmp_path).classes == ["n01440764"] and len(read(tmp_path, held_out=True)) == 3


def test_listing_holds_a_few_bytes_an_image(tmp_path, monkeypatch):
    count = 100_000
    monkeypatch.setattr(
        folders, "image_names", lambda *_: (f"n{i // 1000:08}/{i:020}.JPEG" for i in range(count))
    )
    tracemalloc.start()
    listing = folders.list_folder(tmp_path, False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(listing.labels) == count and peak < 16 * count
