"""Phases, levels, processes and resuming."""

import json

import numpy as np
import pytest
import torch
from t2i.helpers import SHORT, assert_same_run, pairs, task_for, train, write_shard
from transformers import ByT5Tokenizer, T5Config, T5EncoderModel

import priming.t2i
from priming.core.errors import UserError
from priming.core.randomness import Draws
from priming.core.train.plan import plan
from priming.core.train.posttrain import Posttrain
from support import metrics_of, run_process

PHASES = [
    *("pretrain.steps=6", "posttrain.steps=4", "checkpoint_every=1", "data.pretraining=early"),
    'data.mixture=[{folder="late"}]',
    'pretrain.optimiser={name="adamw", lr=2e-3}',
    'pretrain.finetune={start=3, optimiser={name="adamw", lr=1e-3, warmup=2, warmup_from=1e-4}}',
    "posttrain.multistep={levels=[1, 0.5], shares=[1, 0.5], pooled=false}",
    "posttrain.finetune={start=2, shares=[0.5, 0.5]}",
]


@pytest.fixture(scope="module")
def phased(tmp_path_factory):
    """Uneven shards, and a run that has every phase."""
    data = tmp_path_factory.mktemp("data")
    for name, shades in {"early/0": [5], "early/1": range(10, 60, 3), "late/0": range(100, 250, 20)}.items():
        write_shard(data / f"{name}.tar", pairs(shades))
    return data, train(tmp_path_factory.mktemp("phased") / "run", *PHASES, data=data)


def test_fine_tuning_has_its_own_data_and_schedule(phased):
    data, run = phased
    task = task_for(*PHASES, data=data)
    assert [len(task.dataset_at(step)) for step in (2, 3)] == [18, 8]
    assert [m["lr"] for m in metrics_of(run)[:6]] == pytest.approx([2e-3] * 3 + [1e-4, 5.5e-4, 1e-3])


@pytest.mark.parametrize("stop", [3, 4], ids=["between-phases", "within-the-second"])
def test_resuming(tmp_path, phased, stop):
    data, whole = phased
    train(tmp_path / "run", *PHASES, f"pretrain.steps={stop}", "posttrain.steps=0", data=data)
    train(tmp_path / "run", *PHASES, "posttrain.steps=3", data=data)
    assert_same_run(train(tmp_path / "run", *PHASES, data=data), whole)


def test_replayed_micro_batches(tmp_path, phased):
    data, whole = phased
    run = train(tmp_path / "run", *PHASES, "pretrain.micro_batch=5", "posttrain.micro_batch=3", data=data)
    assert_same_run(run, whole, 5e-4)


def test_two_processes(tmp_path, phased):
    data, whole = phased
    settings = [f"--set={each}" for each in ("device=cpu", *PHASES)]
    result = run_process(
        "t2i", "train", "--recipe=tiny", "--data", data, "--out=run", "--processes=2", *settings
    )
    assert result.returncode == 0, result.stderr
    assert_same_run(tmp_path / "run", whole, 5e-4)


@pytest.mark.parametrize("pooled", [True, False])
def test_the_multistep_gradient_is_the_formula(tiny_run, pooled):
    """With one real image the first term is the mean cost to it, and the second is from POT."""
    import ot

    multistep = f"posttrain.multistep={{levels=[1, 0.25], shares=[1, 0.5], pooled={str(pooled).lower()}}}"
    task = task_for(multistep, 'posttrain.encoders=[{name="pixels"}]', "posttrain.groups=2")
    model = priming.t2i.load(tiny_run)
    stage = Posttrain(task, model)
    stage.start(None)
    groups = stage.fetch(0)
    stage.accumulate(groups, 0)

    clean, levels = groups.data / 127.5 - 1, torch.tensor([1, 1, 1, 1, 0.25, 0.25]).view(-1, 1, 1, 1)
    text = tuple(x.repeat_interleave(6, 0) for x in model.embed(groups.condition))

    def generate(role):
        x = (1 - levels) * clean + levels * 2 * stage.draws(0).normal(role, 6, *model.shape)
        return model.generator(x.flatten(0, 1), text).view(2, 6, -1).double()

    def squared(a, b):
        return (a[:, :, None] - b[:, None]).square().sum(-1)

    active, reference, real, terms = generate("active"), generate("reference").detach(), clean.flatten(2), []
    for part in [slice(6)] if pooled else [slice(4), slice(4, 6)]:
        g, other = active[:, part], reference[:, part]
        n = g.shape[1]
        scale = squared(other, real).mean() / 2 + squared(other, other).mean() * n / (n - 1) / 2
        cost, even = squared(g, other) / scale / 2, np.full(n, 1 / n)
        plans = np.stack([ot.sinkhorn(even, even, c.detach().numpy(), 0.05, numItermax=10**5) for c in cost])
        terms.append(squared(g, real).mean() / scale / 2 - (torch.from_numpy(plans) * cost).sum() / 2)
    weight = model.generator.final.weight
    (want,) = torch.autograd.grad(sum(terms) / len(terms), weight)
    assert (weight.grad - want).norm() < 1e-3 * want.norm()


def test_dropped_captions_have_an_empty_mask():
    task = task_for("pretrain.caption_drop=0.25")
    batch = task.dataset.load(np.arange(400))
    _, mask = task.augment(batch, Draws((0,), range(400), torch.device("cpu"))).condition
    kept = mask.any(1)
    assert 70 < (~kept).sum() < 130 and torch.equal(mask[kept], batch.condition[1][kept])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("posttrain.multistep={levels=[1, 0.5], shares=[1]}", "a number for each"),
        ("posttrain.multistep={levels=[0.5], shares=[1]}", "start with 1"),
        ("posttrain={reference=0, multistep={levels=[1, 0.5], shares=[1, 1]}}", "pooled = false"),
        ("posttrain={reference=0, active=1}", "at least 2 active"),
        ("data.pretraining=early", "pretrain.finetune.start"),
        ("model.text.name=someone/t5", "set width"),
    ],
)
def test_faulty_settings(setting, message):
    with pytest.raises(UserError, match=message):
        task_for(setting)


def test_the_papers_recipes():
    fixed, multistep = (task_for(recipe=name).recipe for name in ("b-fixed", "b-multistep"))
    assert [len(phase) for phase in fixed.pretrain.phases()] == [160_000, 40_000]
    assert [len(phase) for phase in multistep.pretrain.phases()] == [250_000, 40_000]
    stage = multistep.posttrain
    assert [stage.counts(stage.active, step) for step in (3999, 4000)] == [[16, 8, 4, 2], [8, 8, 8, 8]]


def test_planning_b16_downloads_nothing(hub, monkeypatch):
    monkeypatch.setattr("priming.t2i.text.load_whole", None)
    result = plan(task_for("posttrain.steps=0", recipe="b-lognormal"))
    last_text = 768 * 768 + 2 * 768 + 3 * 768 * 2048
    assert result["parameters"] == 258_122_880 - 1_574_400 - last_text
    text = result["pretrain"]["networks"]["text"]
    assert text["parameters"] == 341_231_104
    # FLAN-T5 runs on every caption of CC12M, but only once on each of the mixture's.
    caption = 24 * 256 * 2 * (4 * 1024**2 + 3 * 1024 * 2816 + 2 * 256 * 1024)
    assert text["flops"] == pytest.approx(caption * (250_000 * 1024 + 120_000), rel=1e-3)


def test_training_on_a_device(tmp_path, device):
    settings = [f"device={device.type}", "precision=auto", "posttrain.reference=0"]
    ByT5Tokenizer().save_pretrained("t5")
    T5EncoderModel(T5Config(vocab_size=384, d_model=16, d_ff=16, num_layers=1)).save_pretrained("t5")
    settings += ["model.text={name='t5', width=16}"]
    settings += [
        "posttrain.multistep={levels=[1, 0.5], shares=[1, 0.5], pooled=false}",
        "evaluate.every=2",
        "evaluate.num=8",
    ]
    shard = write_shard(tmp_path / "a.tar", pairs(range(0, 250, 25)))
    run = train(tmp_path / "run", *SHORT, *settings, data=shard)
    assert json.loads((run / "scores.jsonl").read_text())["metrics"]["fd"] > 0
    images = priming.t2i.load(run, device=device).sample("shade 25", num=2, steps=2)
    assert images.device.type == device.type and not torch.equal(*images)
