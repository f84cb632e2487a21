"""Device mix-ups, found without a GPU where that is possible."""

import pytest
import torch

import priming.imagenet
from priming.core.errors import UserError
from priming.core.evaluation.scorer import Scorer
from priming.core.features import scales
from priming.core.losses import Frechet, OptimalTransport
from priming.core.metrics.coverage import precision_recall
from priming.core.train import loop
from priming.core.train.compiling import compiles
from priming.core.train.optimiser import Optimiser
from priming.core.train.posttrain import Posttrain
from priming.core.train.pretrain import Pretrain
from support import assert_same_weights, metrics_of, run_process, run_tiny, tiny_command, tiny_task

SETTINGS = [
    ["posttrain.objective.kind=energy", "pretrain.corruption.kind=masking", "data.flip=true"],
    [
        "posttrain.objective.kind=laplacian",
        "pretrain.corruption.kind=logit-normal",
        "posttrain.micro_batch=4",
    ],
    ["posttrain.encoders.1.per_position=true", "model.overlap=1", "posttrain.real=400"],
]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("kind", [Pretrain, Posttrain])
def test_an_update_on_the_meta_device(kind, settings):
    """Data arrives on the CPU, and anything that stays there clashes with the meta tensors."""
    task = tiny_task("posttrain.scale=pair-rms", *settings)
    model = task.model_type(loop.describe(task)).to("meta")
    stage = kind(task, model)
    stage.start(None)
    figures = stage.accumulate(stage.fetch(0), 0)
    assert all(x.is_meta for x in figures.values()) and all(p.grad.is_meta for p in model.parameters())
    optimiser = Optimiser(model.generator, stage.settings.optimiser, bf16=True)
    assert optimiser.clip().is_meta
    optimiser.step(0.1)


def test_code_that_reads_values_makes_no_tensor_on_the_default_device():
    active, reference, real = torch.randn(3, 2, 12, 4).requires_grad_()
    with torch.device("meta"):
        losses = [OptimalTransport(epsilon={0: 1, 1e-5: 1})(active, reference, real), Frechet()(active, real)]
        sum(matched.loss for matched in losses).backward()
        scales.Calibration().observe({"x": real})
        assert precision_recall(active[0], real[0])[0] > 0
    assert all(x.is_cpu for matched in losses for x in (matched.loss, *matched.stats.values()))


def test_bf16_trains_like_fp32_and_keeps_fp32_weights(tmp_path, device, finished_run):
    run = run_tiny(tmp_path / "run", "precision=bf16", f"device={device.type}")
    assert metrics_of(run)[19]["mse"] == pytest.approx(metrics_of(finished_run)[19]["mse"], rel=0.2)
    assert {p.dtype for p in priming.imagenet.load(run).parameters()} == {torch.float32}


def test_a_compiled_run_resumes_and_loads_without_compiling(tmp_path, monkeypatch, finished_run):
    real_compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **options: real_compile(f, backend="aot_eager", **options)
    )
    run_tiny(tmp_path / "run", "compile=true", "posttrain.steps=2")
    assert_same_weights(run_tiny(tmp_path / "run"), finished_run, 2e-4)


def test_a_machine_that_cannot_compile(monkeypatch, capsys):
    def broken(function):
        raise RuntimeError("No working C++ compiler")

    monkeypatch.setattr(torch, "compile", broken)
    assert not compiles(None, torch.device("cuda"), 10**6) and "without it" in capsys.readouterr().err
    with pytest.raises(UserError, match="compile=false"):
        compiles(True, torch.device("cpu"), 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [*SETTINGS, ["compile=true", "precision=auto", "pretrain.pair_noise=true"]]
)
def test_cuda_trains_resumes_and_scores(tmp_path, settings):
    run_tiny(tmp_path / "run", "device=cuda", *settings, "posttrain.steps=5")
    run = run_tiny(tmp_path / "run", "device=cuda", *settings)
    model = priming.imagenet.load(run, device="cuda")
    assert model.sample().is_cuda
    assert Scorer(tiny_task("device=cuda"), model).score_model(model, [0])["metrics"]["fd"] > 0


@pytest.mark.gpu
def test_two_gpus_equal_one(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert run_process(*tiny_command(tmp_path / "two", "device=cuda"), "--processes=2").returncode == 0
    assert_same_weights(tmp_path / "two", run_tiny(tmp_path / "one", "device=cuda"), 2e-3)
