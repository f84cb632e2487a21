"""Reading episodes: formats, splits, conventions and damage."""

import ast
import json
import shutil
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from world.kit import SHORT, make_task, numbered, png, train, write_pairs, write_rlds, write_video

from priming.core.errors import UserError
from priming.world import conventions
from priming.world.conventions import convert, map_bridge
from priming.world.episodes import folder, video
from priming.world.episodes.source import JOINED, Damaged
from support import metrics_of, shared

ROBOT = {"mp4npz": (7, 1), "irasim": (8, 4), "rlds": (24, 1), "lerobot_v21": (2, 1), "lerobot_v30": (2, 1)}


def robot(name):
    return shared(f"data/robot/bridge_{name}")


def assert_windows_line_up(windows):
    target, (history, actions) = windows.load(np.arange(len(windows)))
    frames = (torch.cat([history, target[:, None]], 1).float().mean((2, 3, 4)) / 8).round()
    assert torch.equal(frames[:, :-1], actions[:, :, 0]) and (frames.diff() == 1).all()
    assert (actions[:, :, 1] == actions[:, :1, 1]).all()


def test_action_t_leads_out_of_frame_t_and_no_window_crosses_an_end(tmp_path):
    write_pairs(tmp_path / "data" / "train", [5, 9, 7])
    write_pairs(tmp_path / "data" / "val", [6], first=3)
    task = make_task(data=tmp_path / "data")
    assert len(task.dataset) == 1 + 5 + 3
    assert_windows_line_up(task.dataset)
    assert set(task.dataset.actions[:, 1]) == {0, 1, 2}
    assert set(task.open_dataset(held_out=True).actions[:, 1]) == {3}


def test_an_epoch_takes_one_uniform_window_from_each_episode(tmp_path):
    windows = make_task(data=write_pairs(tmp_path / "data" / "train", [5, 8, 20, 6]).parent).dataset
    drawn = np.concatenate([windows.draw_samples(0, step, 2) for step in range(600)])
    assert (np.sort(windows.groups[drawn].reshape(-1, 3)) == np.arange(3)).all()
    assert set(drawn) == set(range(len(windows)))


def test_the_split_of_rt1():
    held_out = np.sort(folder.carve(87_212, 0.025))
    assert len(held_out) == 2180 and held_out[:5].tolist() == [31, 33, 53, 75, 93]


@pytest.mark.parametrize("name", ROBOT)
def test_real_episodes_train_as_they_are(name, tmp_path):
    run = train(tmp_path / "run", *SHORT, data=robot(name))
    assert [line["stage"] for line in metrics_of(run)] == ["pretrain", "pretrain", "posttrain"]
    task = make_task(data=robot(name))
    sides = [{clip.checksum for clip in task.open_dataset(side).clips} for side in (False, True)]
    assert tuple(map(len, sides)) == ROBOT[name] and not sides[0] & sides[1]


@pytest.mark.parametrize("version", ["v21", "v30"])
def test_lerobot_copies_give_the_windows_of_their_sources(version):
    def clips(name):
        task = make_task("data.actions=bridge", "model.resolution=64", data=robot(name))
        return {
            clip.name: windows.load(np.flatnonzero(windows.groups == index))
            for windows in map(task.open_dataset, (False, True))
            for index, clip in enumerate(windows.clips)
        }

    sources, copies = clips("mp4npz"), clips(f"lerobot_{version}")
    for number, original in enumerate((0, 3, 4)):
        ours, theirs = copies[f"episode {number}"], sources[f"train/{original:09d}.mp4"]
        torch.testing.assert_close(ours.condition[1], theirs.condition[1], rtol=0, atol=1e-5)
        errors = (ours.data.float()[:, None] - theirs.data).square().mean((2, 3, 4))
        assert errors.diagonal().mean() < 6 and min(errors.diagonal(shift).mean() for shift in (-1, 1)) > 60


def test_the_bridge_mapping():
    raw = np.array([[0.01, -1, 1, 0.1, -1, 1, 0.5], [0, 0, 0, 0, 0, 0, 0.99]], np.float32)
    expected = [[0.35, -1.74, 1.74, 0.56, -1.39, 1.39, 1], [0, 0, 0, 0, 0, 0, -1]]
    np.testing.assert_allclose(map_bridge(raw), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "kind"), [("irasim", "bridge"), ("mp4npz", "rt1"), ("lerobot_v21", "rt1"), ("rlds", "rt1")]
)
def test_actions_of_another_convention_are_refused_before_decoding(name, kind, tmp_path):
    with pytest.raises(UserError, match=f"not in the convention {kind}"):
        make_task(f"data.actions={kind}", f"data.cache={tmp_path / 'cache'}", data=robot(name)).open_dataset(
            False
        )
    assert not (tmp_path / "cache").exists()


def test_another_robots_seven_columns_are_not_taken_for_bridges():
    raw = np.zeros((4, 7), np.float32)
    assert convert("bridge", "LeRobot's widowx", raw, "here")[1].shape == (4, 7)
    with pytest.raises(UserError, match="google_robot"):
        convert("bridge", "LeRobot's google_robot", raw, "here")


def test_rlds_cameras_and_copied_validation_episodes(capsys):
    first, second = (
        make_task("data.actions=bridge", *more, data=robot("rlds")) for more in ([], ["data.camera=image_1"])
    )
    assert first.listing.source.camera == "steps/observation/image_0"
    assert "25 of 25 episodes in val are left out" in capsys.readouterr().err
    assert first.dataset.fingerprint != second.dataset.fingerprint
    assert set(first.dataset.actions[:, 6]) <= {-1, 1}
    with pytest.raises(UserError, match=r"one of: .*image_3"):
        make_task("data.camera=wrist", data=robot("rlds")).outline()


def rt1_episode(number, length=6):
    frames, moves = numbered(length, number)
    return {
        "action/base_displacement_vertical_rotation": np.full((length, 1), 9.0),
        "action/terminate_episode": np.full((length, 3), -1),
        "action/rotation_delta": np.tile([3.0, 4, 5], (length, 1)),
        "observation/image": [png(frame) for frame in frames],
        "action/gripper_closedness_action": np.full((length, 1), 6.0),
        "action/world_vector": np.hstack([moves, np.full((length, 1), 22.0)]),
        "action/base_displacement_vector": np.tile([7.0, 8], (length, 1)),
    }


def test_rt1_records_and_damaged_shards(tmp_path, capsys):
    shards = [[rt1_episode(3 * shard + i) for i in range(3)] for shard in range(3)]
    root = write_rlds(tmp_path / "fractal" / "0.1.0", shards)
    whole = make_task("data.actions=rt1", data=root.parent)
    assert whole.dataset.actions[0, 2:].tolist() == [22, 3, 4, 5, 6, 7, 8, 9]
    assert_windows_line_up(whole.dataset)
    held_out = np.random.default_rng(314).permutation(9)[0]
    assert set(whole.dataset.actions[:, 1]) == set(range(9)) - {held_out}

    first, second, _ = sorted(root.glob("*.tfrecord*"))
    first.write_bytes(first.read_bytes()[:-40])
    second.write_bytes(second.read_bytes().replace(b"IDAT", b"IDAX", 1))
    damaged = make_task("data.actions=rt1", data=root)
    assert set(damaged.dataset.actions[:, 1]) == set(range(9)) - {held_out, 2, 3}
    message = capsys.readouterr().err
    assert "00000-of-00003, record 2: its shard is missing, or is cut off" in message
    assert "00001-of-00003, record 0: its checksum does not match" in message


def test_another_robots_rlds_fields_are_joined_by_name(tmp_path):
    frames, moves = numbered(6)
    episode = {"action/open": np.full(6, -2), "action/move": moves, "observation/rgb": [*map(png, frames)]}
    windows = make_task(data=write_rlds(tmp_path / "data", [[episode] * 2], "mine")).dataset
    assert (
        windows.actions[3].tolist() == [3, 0, -2]
        and windows.convention.origin == "RLDS mine, joined from move, open"
    )


def test_lerobot_with_images_in_its_tables_and_a_split_of_its_own(tmp_path):
    (root := tmp_path / "data" / "meta").mkdir(parents=True)
    features = {"action": {"dtype": "float32"}, "a.wrist": {"dtype": "image"}, "a.z": {"dtype": "image"}}
    info = {"codebase_version": "v2.0", "chunks_size": 2, "features": features, "video_path": None}
    info |= {"data_path": "{episode_chunk}-{episode_index}.parquet", "splits": {"train": "0:2", "val": "2:3"}}
    (root / "info.json").write_text(json.dumps(info))
    (root / "episodes.jsonl").write_text("".join(f'{{"episode_index": {i}}}\n' for i in range(3)))
    for number in range(3):
        frames, moves = numbered(7, number)
        columns = {"action": moves.tolist(), "a.z": [{"bytes": png(frame)} for frame in frames]}
        table = pa.table(columns | {"episode_index": [number] * 7, "frame_index": range(7)})
        pq.write_table(table, root.parent / f"{number // 2}-{number}.parquet")
    task = make_task(data=root.parent)
    assert_windows_line_up(task.dataset)
    assert set(task.open_dataset(held_out=True).actions[:, 1]) == {2}


def test_short_and_damaged_episodes_are_named_and_counted(tmp_path, capsys):
    data = write_pairs(tmp_path / "data" / "train", [8, 8, 4, 8, 8, 8, 8, 8, 8])
    write_pairs(data.parent / "val", [5], first=20)
    (data / "003.mp4").write_bytes(b"not a video")
    (data / "004.npz").unlink()
    np.savez(data / "005.npz", np.full((8, 2), np.nan))
    np.savez(data / "006.npz", np.ones((8, 3)))
    np.savez(data / "007.npz", np.array([{}] * 8))
    np.savez(data / "008.npz", actions=numbered(30, 8)[1], rewards=np.ones(30))
    (data / "._000.mp4").write_bytes(b"macOS leaves these")
    windows = make_task(data=data.parent).dataset
    assert [clip.name for clip in windows.clips] == [f"train/00{i}.mp4" for i in (0, 1, 8)]
    assert_windows_line_up(windows)
    message = capsys.readouterr().err
    assert "6 of 9 episodes" in message and "008.mp4: it has 30 actions and 8 frames" in message
    reasons = [
        "it has 4 frames",
        "its video cannot",
        "its actions, 004.npz",
        "some of",
        "its actions are 3",
        "Obj",
    ]
    assert all(f"00{number}.mp4: {reason}" in message for number, reason in enumerate(reasons, 2))


def test_a_video_with_fewer_frames_than_its_header_claims(tmp_path, capsys):
    data = write_pairs(tmp_path / "data" / "train", [8])
    write_pairs(data.parent / "val", [5], first=20)
    frames = np.random.default_rng(0).integers(0, 256, (431, 16, 16, 3), np.uint8)
    write_video(data / "cut.mp4", frames, movflags="faststart")
    np.savez(data / "cut.npz", numbered(431)[1])
    content = (data / "cut.mp4").read_bytes()
    (data / "cut.mp4").write_bytes(content[: len(content) * 7 // 10])
    assert all(clip.length < 310 for clip in make_task(data=data.parent).dataset.clips)
    assert "train/cut.mp4: it" in capsys.readouterr().err


def test_a_decoder_that_hangs_is_given_up_on(tmp_path, monkeypatch):
    path = write_pairs(tmp_path, [5]) / "000.mp4"
    with monkeypatch.context() as patch:
        patch.setattr(video, "_IDLE", [])
        patch.setattr(video, "PATIENCE", 0.2)
        patch.setattr(
            video.Decoder, "COMMAND", [sys.executable, "-uc", "import time; print({}); time.sleep(99)"]
        )
        started = time.monotonic()
        with pytest.raises(Damaged, match="gave no frame"):
            next(video.read_video(path))
    assert time.monotonic() - started < 20 and len(list(video.read_video(path, 2))) == 3


def test_folders_that_cannot_be_used_say_why(tmp_path):
    with pytest.raises(UserError, match=r"no episodes in .*NAME\.mp4 beside"):
        make_task(data=tmp_path).outline()
    for name in ("a", "b"):
        write_pairs(tmp_path / name, [3, 3])
    with pytest.raises(UserError, match="several data sets"):
        make_task(data=tmp_path).outline()
    with pytest.raises(UserError, match="no usable episode"):
        make_task(data=tmp_path / "a").open_dataset(False)
    (tmp_path / "a" / "meta").mkdir()
    (tmp_path / "a" / "meta" / "info.json").write_text("{}")
    with pytest.raises(UserError, match="cannot be read: it lacks 'features'"):
        make_task(data=tmp_path / "a").outline()


def test_an_annotation_cannot_name_a_file_outside_its_folder(tmp_path):
    write_pairs(tmp_path, [6])
    (notes := tmp_path / "data" / "annotation" / "train").mkdir(parents=True)
    (notes / "0.json").write_text(json.dumps({"action": [[0]] * 5, "videos": [{"video_path": "../000.mp4"}]}))
    with pytest.raises(Damaged, match="outside"):
        folder.open_folder(tmp_path / "data", None)[1].splits["train"][0].open()


def test_the_fingerprint_follows_content_and_not_place(tmp_path):
    data = write_pairs(tmp_path / "data", [6, 7, 8])
    before = make_task(data=data).dataset
    assert make_task(data=shutil.copytree(data, tmp_path / "moved")).dataset.fingerprint == before.fingerprint
    file = (data / before.clips[0].name).with_suffix(".npz")
    np.savez(file, np.load(file)["arr_0"] + 1)
    assert make_task(data=data).dataset.fingerprint != before.fingerprint


def test_recording_more_never_holds_out_an_episode_that_trained(tmp_path):
    trained, marks = set(), []
    for first in range(0, 12, 3):
        write_pairs(tmp_path / "data", [6] * 3, first)
        listing = make_task(data=tmp_path / "data").listing
        assert not trained & {episode.name for episode in listing.split.held_out}
        assert all(map(listing.has, marks)) and not listing.has(None)
        trained |= {episode.name for episode in listing.split.train}
        marks.append(listing.mark)


def test_a_validation_folder_does_not_train(tmp_path):
    write_pairs(tmp_path / "val", [6, 6])
    with pytest.raises(UserError, match="never train"):
        make_task(data=tmp_path / "val").open_dataset(held_out=False)


def test_fields_joined_by_name_are_not_bridges_vector():
    actions = np.full((50, 7), 0.01, np.float32)
    conventions.convert("bridge", "RLDS bridge", actions, "here")
    with pytest.raises(UserError, match="not in the convention bridge"):
        conventions.convert("bridge", f"RLDS bridge{JOINED}open_gripper, world_vector", actions, "here")


def test_no_two_threads_parse_an_arrays_header_at_once(tmp_path, monkeypatch):
    """In Python 3.11 one of them may fail, and its episode would pass for damaged."""
    data, parse, inside, crowds = write_pairs(tmp_path / "data", [6] * 8), ast.literal_eval, [], []

    def slowly(text):
        inside.append(text)
        time.sleep(0.01)
        crowds.append(len(inside))
        inside.pop()
        return parse(text)

    monkeypatch.setattr(ast, "literal_eval", slowly)
    assert len(make_task("data.workers=4", data=data).dataset.clips) == 7 and max(crowds) == 1
