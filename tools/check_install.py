"""Install each task with core alone, outside the checkout, from wheels and from a git URL, and train it.

Installing PyTorch takes minutes and gigabytes, so each environment starts with links to core's third-party
dependencies in the running one, and to nothing else. pip resolves and installs the rest.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
import venv
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
TASKS = ("world", "t2i", "imagenet")  # The slowest first.
PIP = (sys.executable, "-m", "pip")
COMMAND_SECONDS = 900


class Failure(Exception):
    """A check that did not pass."""


def project(package: str) -> dict[str, Any]:
    file = ROOT / "packages" / f"priming-{package}" / "pyproject.toml"
    return tomllib.loads(file.read_text(encoding="utf-8"))["project"]


def requirements(package: str) -> set[str]:
    return {canonicalize_name(Requirement(line).name) for line in project(package)["dependencies"]}


def closure(lines: Iterable[str]) -> list[metadata.Distribution]:
    """The running environment's distributions that these requirements need, directly or not."""
    found: dict[str, metadata.Distribution] = {}
    seen: set[tuple[str, str]] = set()
    pending = [(line, "") for line in lines]
    while pending:
        line, asked = pending.pop()
        requirement = Requirement(line)
        if requirement.marker and not requirement.marker.evaluate({"extra": asked}):
            continue
        name = canonicalize_name(requirement.name)
        try:
            found[name] = metadata.distribution(name)
        except metadata.PackageNotFoundError:  # pip will install it.
            continue
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                pending += [(needed, extra) for needed in found[name].requires or ()]
    return list(found.values())


def linked_files() -> dict[str, str]:
    """The files of core's third-party dependencies: the path within site-packages, and the whole path."""
    return {
        str(file): str(file.locate())
        for distribution in closure(project("core")["dependencies"])
        for file in distribution.files or ()
        if file.parts[0] != ".." and not file.is_absolute()
    }


def link(files: dict[str, str], site: Path) -> None:
    """File by file: through a linked folder, pip would write into the running environment."""
    for name, source in files.items():
        target = site / name
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            target.hardlink_to(source)
        except FileNotFoundError:  # Bytecode may be listed and absent.
            continue
        except OSError:  # Another file system.
            target.symlink_to(source)


def run(*command: str | Path, cwd: Path, **variables: str) -> None:
    """Run without the variables that could lead Python or git back to the checkout."""
    leaks = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    environment = {name: value for name, value in os.environ.items() if name not in leaks} | variables
    words = list(map(str, command))
    done = subprocess.run(
        words, cwd=cwd, env=environment, capture_output=True, text=True, timeout=COMMAND_SECONDS
    )
    if done.returncode:
        raise Failure(f"`{shlex.join(words)}` ended with {done.returncode}:\n{done.stdout}{done.stderr}")


def snapshot(repository: Path) -> None:
    """A repository of the packages as they are now, so that a git URL sees uncommitted changes too."""
    shutil.copytree(ROOT / "packages", repository / "packages")
    shutil.copy(ROOT / ".gitignore", repository)
    author = ("-c", "user.name=check", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for arguments in (("init",), ("add", "."), (*author, "commit", "--message=Snapshot")):
        run("git", *arguments, cwd=repository)


def check_alone(task: str, site: Path) -> None:
    others = [other for other in TASKS if other != task]
    foreign = {name for other in others for name in (f"priming-{other}", *requirements(other))}
    installed = {canonicalize_name(found.name) for found in metadata.distributions(path=[str(site)])}
    if extra := installed & foreign - requirements(task):
        raise Failure(f"it pulls in what belongs to other tasks: {', '.join(sorted(extra))}")


def check(task: str, work: Path, files: dict[str, str]) -> None:
    home, name = work / task, f"priming-{task}"
    venv.create(home, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", {"base": str(home), "platbase": str(home)})
    site, scripts = Path(paths["purelib"]), Path(paths["scripts"])
    link(files, site)

    def pip(*arguments: str) -> None:
        run(*PIP, "--python", home, *arguments, cwd=work)

    def train(origin: str) -> None:
        check_alone(task, site)
        command = (scripts / "priming", task, "train", "--recipe", "tiny", "--out", home / origin)
        run(*command, cwd=home, XDG_CACHE_HOME=str(home / f"{origin}-cache"), OMP_NUM_THREADS="1")
        if not any((home / origin / "model").glob("*.safetensors")):
            raise Failure(f"from {origin}, it trains and leaves no model")
        print(f"{name} installs from {origin} and trains", flush=True)

    pip("install", "--no-compile", "--find-links", "dist", f"{name}=={project(task)['version']}")
    pip("uninstall", "--yes", "priming-core", name)
    # The bare name works too. With an index, a namesake of a higher version could win, and would be run here.
    pip("install", "--no-index", "--find-links", "dist", name)
    train("wheels")

    pip("uninstall", "--yes", "priming-core", name)
    url = f"git+{(work / 'repository').as_uri()}#subdirectory=packages"
    pip("install", f"{url}/priming-core", f"{url}/{name}")
    train("git")


def main(
    fresh: Annotated[bool, typer.Option("--fresh", help="Link nothing: pip installs PyTorch too.")] = False,
    jobs: Annotated[int, typer.Option(min=1, help="Tasks checked at a time.")] = 2,
) -> None:
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="priming-install-") as folder, ThreadPoolExecutor(jobs) as pool:
        work = Path(folder)
        snapshot(work / "repository")

        def build(package: Path) -> None:
            run(*PIP, "wheel", "--no-deps", "--wheel-dir", "dist", package, cwd=work)

        builds = pool.map(build, sorted(work.glob("repository/packages/priming-*")))
        files = {} if fresh else linked_files()
        list(builds)
        checks = {task: pool.submit(check, task, work, files) for task in TASKS}
        errors = {task: error for task, done in checks.items() if (error := done.exception())}
    for task, error in errors.items():
        print(f"priming-{task} failed: {error}", file=sys.stderr)
    print(f"{len(TASKS) - len(errors)} of {len(TASKS)} tasks passed in {time.monotonic() - start:.0f} s")
    raise typer.Exit(bool(errors))


if __name__ == "__main__":
    typer.run(main)
