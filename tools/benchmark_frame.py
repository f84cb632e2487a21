"""Time one decoded RT-1 frame at batch 1 through `step`, on random weights and with no download.

python tools/benchmark_frame.py
"""

import argparse
import json
import statistics
import sys
import time

import torch

from priming.core.distributed import pick_device
from priming.core.precision import full_precision
from priming.core.recipe_files import override, read_recipe, validate
from priming.core.train.loop import describe
from priming.world.cli import RECIPES
from priming.world.model import WorldModel
from priming.world.recipe import WorldRecipe
from priming.world.task import WorldTask

WAYS = {
    "eager_fp32": {"precision": "fp32", "graph": False},
    "default": {},
    "compiled": {"compile": True},
}


def random_model(recipe: str, assignments: list[str]) -> WorldModel:
    table = override(read_recipe(recipe, RECIPES), ["model.vae.pretrained=false", *assignments])
    task = WorldTask(validate(table, WorldRecipe))
    task.dataset = task.outline()
    torch.manual_seed(0)
    model = WorldModel(describe(task))
    for parameter in model.generator.parameters():
        if not parameter.any():  # Layers that start at zero would hide a wrong result.
            torch.nn.init.normal_(parameter, std=0.01)
    return model.eval()


def measure(model: WorldModel, way: dict, steps: int) -> tuple[dict[str, float], torch.Tensor]:
    """Milliseconds a step, each waited for, and the first frame."""
    wait = torch.cuda.synchronize if model.device.type == "cuda" else lambda: None
    size, random = model.codec.resolution, torch.Generator().manual_seed(0)
    frames = torch.rand(1, model.history, 3, size, size, generator=random)
    action = torch.rand(1, model.convention.width, generator=random)
    simulator = model.simulator(**way)
    simulator.reset(frames)

    def timed(decode: bool) -> tuple[float, torch.Tensor]:
        wait()
        start = time.perf_counter()
        output = simulator.step(action, decode)
        wait()
        return 1000 * (time.perf_counter() - start), output

    first, frame = timed(True)
    whole, network = ([timed(decode)[0] for _ in range(steps)] for decode in (True, False))
    figures = {"ms_per_frame": statistics.median(whole), "slowest_ms": max(whole)}
    return figures | {"network_ms": statistics.median(network), "first_step_ms": first}, frame


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="rt1")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, help="By default, 100 on a GPU and 3 on a CPU.")
    parser.add_argument("--ways", nargs="+", choices=WAYS, help="By default, a CPU leaves out compiled.")
    options, device = parser.parse_args(), pick_device()
    on_gpu, model = device.type == "cuda", random_model(options.recipe, options.set).to(device)
    steps = options.steps or (100 if on_gpu else 3)
    with full_precision(device):
        figures, exact = measure(model, WAYS["eager_fp32"], steps)
    results = {"eager_fp32": figures}
    for name in options.ways or list(WAYS)[: 3 if on_gpu else 2]:
        if name not in results:
            figures, frame = measure(model, WAYS[name], steps)
            figures["speed_up"] = results["eager_fp32"]["ms_per_frame"] / figures["ms_per_frame"]
            results[name] = figures | {"mean_error": (frame - exact).abs().mean().item()}
            print(name, json.dumps(results[name]), file=sys.stderr)
    hardware = torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(json.dumps({"recipe": options.recipe, "device": hardware, "torch": torch.__version__, **results}))


if __name__ == "__main__":
    main()
