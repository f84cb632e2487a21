"""Faults that people meet with generators like these. Most are tested beside the code that they concern:

Kernel underflow          core/losses/test_solver: costs_near_one, running_out_of_iterations; here
A scale of zero           core/test_matching: state_dict_resumes_and_collapse_stays_finite; here
Square root of zero       core/losses/test_objectives: mmd_against_its_formula_with_coinciding_points
Scaled gradients          core/train/test_equivalence: micro_batches, two_processes, three_processes
One shard, uneven shards  t2i/test_training: two_processes
CMYK, wrong suffixes      core/data/test_images: colours_whatever_the_format_and_the_name; here
EXIF                      core/data/test_images: photos_come_out_upright, a_zero_denominator; here
Flat and empty folders    imagenet/test_data: flat_uneven_and_tiny_folders_train, refusals
Frames that are missing   world/test_episodes: a_video_with_fewer_frames, a_decoder_that_hangs
Which frame an action is  world/test_episodes: action_t_leads_out_of_frame_t
Killed while saving       core/train/test_run_folder: a_damaged_checkpoint, a_save_that_fails
Resumed on other ranks    core/train/test_equivalence: stopped_on_two_processes_and_resumed_on_one;
                          core/test_corruption: draws_differ_by_row_step_and_purpose
Wrapper prefixes          core/train/test_devices: a_compiled_run_resumes_and_loads; here
A short run's EMA         core/train/test_optimiser: a_short_runs_average_holds_its_late_weights
FID from few images       core/metrics/test_scores: fewer_samples_than_features;
                          imagenet/test_commands: evaluate_says_what_it_scored
The wrong reference       imagenet/test_evaluation: stored_statistics_score_like_the_data; here
GenEval's detector        t2i/test_benchmarks: the_detector_is_whole_or_an_error, geneval_from_prompts
A loss that stays at 1    here
"""

import io
import json
import shutil
import struct

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from t2i.helpers import task_for, write_files, write_shard

import priming.imagenet
from priming.core.errors import UserError
from priming.core.losses import Energy, Laplacian, OptimalTransport
from priming.core.matching import DistributionMatching
from priming.imagenet.data import open_images
from support import metrics_of, relative_error, run_tiny


def test_the_gradient_at_a_small_epsilon_is_that_of_float64():
    sets = torch.randn(3, 64, 256) / 16  # Costs are near 1.
    gradients = []
    for active, reference, real in (sets, sets.double()):
        active = active.clone().requires_grad_()
        loss, stats = OptimalTransport(epsilon=0.001)(active, reference, real)
        assert 0.5 < stats["attraction"] < 1.5
        gradients += torch.autograd.grad(loss, active)
    assert relative_error(*gradients) < 1e-2


@pytest.mark.parametrize("objective", [OptimalTransport(), Energy(), Laplacian()], ids=lambda x: x.kind)
@pytest.mark.parametrize("case", ["one copy", "generated collapsed", "real collapsed", "all zero"])
def test_coinciding_points_leave_the_scale_and_the_gradient_finite(objective, case):
    active, reference, real = sets = torch.rand(3, 4, 3, 2, 2)
    if case == "one copy":
        active[0] = reference[0] = real[0]
    elif case == "generated collapsed":
        sets[:2] = real[0]
    elif case == "real collapsed":
        real[1:] = real[0]
    else:
        sets.zero_()
    active = active.clone().requires_grad_()
    (loss := DistributionMatching("pixels", objective)(active, reference, real)).backward()
    assert loss.isfinite() and active.grad.isfinite().all()


def odd_photos():
    """Each is red above blue, once it is read rightly."""
    picture = Image.fromarray(
        np.array([[[220, 30, 30]], [[30, 30, 220]]], np.uint8).repeat(16, 0).repeat(32, 1)
    )
    fields = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHII", 0x011A, 5, 1, 38)
    turned = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + fields + struct.pack("<III", 0, 72, 0)
    forms = [
        (picture.convert("CMYK"), "JPEG", b""),
        (picture, "PNG", b""),
        (picture.rotate(90), "JPEG", turned),  # Orientation 6, and a zero denominator.
        (picture, "JPEG", b"Exif\0\0nonsense"),
    ]
    for number, (image, kind, exif) in enumerate(forms):
        image.save(file := io.BytesIO(), kind, exif=exif)
        yield f"{number}.JPEG", file.getvalue()


@pytest.mark.parametrize("held_out", [False, True], ids=["training", "reference"])
@pytest.mark.parametrize("layout", ["folder", "parquet", "captioned", "tar"])
def test_odd_photos_are_read_alike_everywhere(tmp_path, layout, held_out):
    photos, data = dict(odd_photos()), tmp_path / "data"
    captions = {name.replace("JPEG", "txt"): name.encode() for name in photos}
    if layout == "parquet":
        parquet.write_table(pa.table({"image": [*photos.values()]}), data := tmp_path / "a.parquet")
    elif layout == "tar":
        write_shard(data / "a.tar", photos | captions)
    else:
        write_files(data, photos | captions)
    if layout in ("folder", "parquet"):
        dataset = open_images(data, 16, held_out, None)
    else:
        dataset = task_for(data=data).open_dataset(held_out)
    pixels = dataset.load(np.arange(len(dataset))).data[:, :, 3::9, 3::9].permute(0, 3, 2, 1).int()
    assert len(pixels) == 4 and (pixels - torch.tensor([[220, 30, 30], [30, 30, 220]])).abs().max() < 16


@pytest.mark.parametrize("change", ["module.", "_orig_mod.", None], ids=["ddp", "compile", "missing"])
def test_saved_names_are_bare_and_loading_is_strict(tmp_path, finished_run, change):
    file = shutil.copytree(finished_run / "model", tmp_path / "model") / "model.safetensors"
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    assert not any("module." in name or "_orig_mod." in name for name in tensors)
    name, tensor = tensors.popitem()
    save_file(tensors | ({change + name: tensor} if change else {}), file, metadata)
    with pytest.raises(UserError):
        priming.imagenet.load(file.parent)


def test_statistics_of_another_resolution_are_refused(command, finished_run):
    command("stats", "--recipe=tiny", "--out=a.npz", "--num=16", "--set=device=cpu")
    with np.load("a.npz") as file:
        arrays, description = dict(file), json.loads(str(file["description"]))
    description["origin"]["resolution"] = 256
    np.savez("a.npz", **arrays | {"description": json.dumps(description)})
    said = command("evaluate", finished_run, "--reference=a.npz", status=1).err
    assert "the resolution is 256, and here it is 16" in said


def test_an_adaptive_loss_has_the_plain_error_beside_it(tmp_path):
    run = run_tiny(tmp_path / "run", "pretrain.adaptive=true", "pretrain.steps=8", "posttrain.steps=0")
    first, *_, last = metrics_of(run)
    assert [first["loss"], last["loss"]] == pytest.approx([1, 1], abs=0.01)
    assert last["mse"] < 0.95 * first["mse"] and any(run.glob("samples/pretrain-*.png"))
