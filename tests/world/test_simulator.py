"""`reset` and `step`."""

import numpy as np
import pytest
import torch
from world.kit import make_task

import priming.world
from priming.core.errors import UserError
from priming.core.precision import full_precision
from priming.core.train.loop import describe
from priming.world.model import WorldModel
from support import relative_error


@pytest.fixture
def model(world_run):
    return priming.world.load(world_run)


def test_steps_feed_back_frames_and_actions_in_order(model):
    calls = []
    model.generator.register_forward_hook(lambda _, inputs, output: calls.append((*inputs[1], output)))
    frames, actions = torch.randint(256, (2, 6, 3, 16, 16), dtype=torch.uint8), torch.randn(2, 8, 2)
    simulator = model.simulator("fp32")
    simulator.reset(frames, actions[:, :5])
    latents = list((frames / 127.5 - 1).unbind(1))
    for time in range(5, 8):
        image = simulator.step(actions[:, time])
        history, recent, output = calls[-1]
        torch.testing.assert_close(history, torch.stack(latents[-4:], 1))
        assert torch.equal(recent, actions[:, time - 3 : time + 1])
        torch.testing.assert_close(image, (output / 2 + 0.5).clamp(0, 1))
        latents.append(output)
    assert len(calls) == 3


def test_a_seed_repeats_and_rows_have_their_own_noise(model):
    frames, actions = torch.rand(1, 4, 3, 16, 16).expand(2, -1, -1, -1, -1), torch.zeros(2, 5, 2)
    first, again, other = (model.sample(frames, actions, seed) for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other) and not torch.equal(*first)
    model.reset(frames, actions[:, :3])
    assert torch.equal(model.step(actions[:, 3]), first[:, 0])


def test_one_camera_frame_is_enough(model):
    frame = np.random.default_rng(0).integers(0, 256, (1, 48, 64, 3), np.uint8)[..., ::-1]
    model.reset(frame)
    alone = model.step([[0.1, 0]])
    model.reset(
        torch.tensor(frame.copy()).permute(0, 3, 1, 2).expand(1, 4, -1, -1, -1), model.idle.expand(1, 3, 2)
    )
    assert torch.equal(model.step(np.array([[0.1, 0]])), alone)


def test_bad_input_is_refused_and_loses_nothing(model):
    with pytest.raises(UserError, match="Call reset"):
        model.step(torch.zeros(1, 2))
    frames = torch.rand(1, 4, 3, 16, 16)
    model.reset(frames)
    expected = model.step(torch.zeros(1, 2))
    model.reset(frames)
    for call, message in [
        (lambda: model.step(torch.zeros(1, 7)), r"shape \[1, 2\]"),
        (lambda: model.step(torch.full((1, 2), torch.nan)), "finite"),
        (lambda: model.reset(255 * frames), r"in \[0, 1\]"),
        (lambda: model.reset(frames[0, 0]), "batch, time"),
        (lambda: model.reset(frames, torch.zeros(1, 4, 2)), r"shape \[1, 3, 2\]"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    assert torch.equal(model.step(torch.zeros(1, 2)), expected)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"precision": "fp32"}, 1e-4),
        ({"precision": "bf16"}, 0.05),
        pytest.param({"precision": "bf16", "compile": True}, 0.05, marks=pytest.mark.gpu),
    ],
)
def test_fast_steps_agree_with_plain_ones(options, tolerance, vae, device):
    task = make_task(f"model.vae.name={vae}", "model.token_width=8")
    task.dataset = task.outline()
    model = WorldModel(describe(task)).to(device)
    plain, fast = model.simulator("fp32", graph=False), model.simulator(**options)
    for batch in (2, 2, 1):  # The weights change too, as when a model is trained between episodes.
        for parameter in model.generator.parameters():
            torch.nn.init.normal_(parameter, std=0.1)
        frames, actions, found = torch.rand(batch, 4, 3, 16, 16), torch.randn(3, batch, 2), []
        for simulator in (plain, fast):
            with full_precision(device):
                simulator.reset(frames)
                found.append(torch.stack([simulator.step(action) for action in actions]))
        assert relative_error(found[1] - 0.5, found[0] - 0.5) < tolerance
