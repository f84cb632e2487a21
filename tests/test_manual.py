"""The manual's `priming` commands run, at the size of the `tiny` recipes."""

import pkgutil
import re
import shlex
from pathlib import Path

import pytest
import typer
from t2i.helpers import pairs, write_files
from world.kit import write_pairs

from priming.core import actions
from priming.core.cli import build_app
from priming.core.recipe_files import read_recipe, validate
from support import ROOT, write_images

TASKS = {
    "imagenet": ("priming.imagenet.task:ImageTask", "priming.imagenet.cli"),
    "t2i": ("priming.t2i.task:TextTask", "priming.t2i.cli"),
    "world": ("priming.world.task:WorldTask", "priming.world.cli"),
    "motion": ("priming_motion.task:MotionTask", "priming_motion"),
}
NEEDS_DOWNLOADS = re.compile(r"hf:|\.pth|\$|\b(fid|clip|neighbours|geneval|dpg|plan|rt1)\b|--init")
"""These are only parsed. Other tests run them on stand-ins."""
SHORT = ["--set=pretrain.steps=2", "--set=posttrain.steps=2", "--set=evaluate.num=8", "--set=device=cpu"]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    lines = re.split(r"\n| && ", "".join(blocks(page, "bash")).replace("\\\n", ""))
    lines = [line.removeprefix("hatch run ") for line in lines if "[--" not in line]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("priming ")]


def parts(task):
    kind, module = map(pkgutil.resolve_name, TASKS[task])
    return kind, Path(module.__file__).parent / "recipes"


def at_tiny_size(task, verb, options):
    """The recipe is checked as it is written, and then gives way to `tiny` in the same folder."""
    data, out = (options.get(key) and Path(options[key]) for key in ("data", "out"))
    request = actions.Request(verb, options["recipe"], data, out, list(options["set_"] or ()), None)
    out = actions.plan_run(*parts(task), request)[1]
    kept = [
        f"--set={each}" for each in request.assignments if each.startswith(("trackers", "evaluate", "data"))
    ]
    return [
        task,
        verb,
        "--recipe=tiny",
        *kept,
        *SHORT,
        *[f"--data={data}"] * bool(data),
        *[f"--out={out}"] * (verb != "prepare"),
    ]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands(page, priming):
    for name in ("photos", "imagenet", "cifar10", "other-model"):
        write_images(Path(name), {"sea otter": 5, "seal": 5}, (16, 16))
    for name in ("pairs", "emoji", "data"):
        write_files(Path(name), pairs(range(0, 250, 25)))
    write_pairs(Path("episodes"), [8, 8])
    if page.name in ("evaluation.md", "sharing.md"):  # They start from the README's run.
        means = "--set=posttrain.encoders.1.readouts=['mean']"
        priming("imagenet", "train", "--recipe=tiny", *SHORT, means, "--data=photos", "--out=runs/mine")
    app = typer.main.get_command(build_app())
    for task, verb, *rest in commands(page):
        options = app.commands[task].commands[verb].make_context(verb, list(rest)).params
        if NEEDS_DOWNLOADS.search(" ".join([verb, *rest])):
            continue
        if verb in ("train", "pretrain", "prepare"):
            priming(*at_tiny_size(task, verb, options))
        elif "other-model/" in rest:
            priming(task, verb, *rest, "--recipe=tiny")
        else:
            priming(task, verb, *rest, *["--num=8", "--probes=2", "--rank=2"] * (verb == "align"))
    if page.name == "sharing.md":
        exec(blocks(page, "python")[0].replace("size = 64", "size = 16"), scope := {})
        assert scope["images"].shape == (4, 3, 16, 16)


def test_the_recipe_with_plugins():
    Path("mine.toml").write_text(*blocks(ROOT / "docs/extending.md", "toml"))
    kind, recipes = parts("motion")
    assert (
        validate(read_recipe("mine.toml", recipes), kind.recipe_type).posttrain.objective.name == "gaussian"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
