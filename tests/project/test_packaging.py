import os
import re
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support import ROOT, USER, as_user, needs_program, needs_root, run
from support.daemons import load, of_type

# Each of these would be imported in place of ours, if ours had such a name at the top level.
USERS_MODULES = ["config", "daemon", "collectors", "systemd", "records"]
JOB = """\
import config, profiler_daemon
with profiler_daemon.record() as recording:
    pass
recording.save("run.msgpack")
print(config.MINE, profiler_daemon.__file__)
"""


def copy_tree(folder):
    skipped = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for name in ("src", "daemon", "collectors", "config", "systemd"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=skipped)
    for name in ("pyproject.toml", "README.md", "Makefile", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree, as a repository of its own."""
    return copy_tree(tmp_path_factory.mktemp("clone"))


def wheel(clone):
    run([sys.executable, "-m", "build", "--no-isolation", "--outdir", clone.parent / "dist", clone])  # From the sdist.
    return next((clone.parent / "dist").glob("*.whl"))


def git_url(clone):
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "Test"]):
        run(["git", *words], cwd=clone)
    return f"git+file://{clone}"


@pytest.mark.system
@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=needs_program("git", "git"))])
def test_an_installed_copy_runs_beside_a_users_own_modules(clone, tmp_path, source):
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    site = next(tmp_path.glob("venv/lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # Dependencies, with no download.
    run([python, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-deps", "-I", source(clone)])

    for name in USERS_MODULES:
        (tmp_path / f"{name}.py").write_text("MINE = 'mine'")
    (tmp_path / "job.py").write_text(JOB)
    done = run([python, "job.py"], cwd=tmp_path)
    assert done.stdout == f"mine {site}/profiler_daemon/__init__.py\n"
    assert of_type(load(tmp_path / "run.msgpack"), "samples")
    assert "collectors:" in run([tmp_path / "venv/bin/profiler-daemon", "config", "show"], cwd=tmp_path).stdout

    def files(package):
        found = run(["find", "-L", ".", "-type", "f", "-not", "-name", "*.pyc"], cwd=package)
        return set(found.stdout.splitlines())

    assert files(site / "profiler_daemon") == files(ROOT / "src/profiler_daemon")


def service_commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (block,) = [block for block in blocks if "service install" in block]
    return [command.strip() for line in block.splitlines() for command in line.partition("#")[0].split("&&")]


def test_the_readme_and_the_manual_install_the_service_alike():
    assert service_commands("README.md") == service_commands("docs/service.md")


@pytest.mark.system
@needs_root
@needs_program("git", "git")
@needs_program("make", "make")
def test_the_readmes_service_install_leaves_nothing_of_roots_in_the_clone(folder):
    clone, prefix, tools = copy_tree(folder / "clone"), folder / "opt", folder / "tools"
    git_url(clone)
    run(["chown", "-hR", f"{USER}:{USER}", clone])
    # With no download: this environment lends its setuptools to the builds, and its packages to the service.
    tools.mkdir()
    for pattern in ("setuptools*", "_distutils_hack", "pkg_resources", "wheel*", "packaging*"):
        for path in Path(sysconfig.get_path("purelib")).glob(pattern):
            (tools / path.name).symlink_to(path)
    offline = {"PIP_NO_INDEX": 1, "PIP_NO_DEPS": 1, "PIP_NO_BUILD_ISOLATION": "false", "PIP_CONFIG_FILE": os.devnull}
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = offline | {"PYTHONPATH": tools, "PATH": path, "PYTHONDONTWRITEBYTECODE": ""}

    *commands, last = service_commands("README.md")
    assert last == "sudo systemctl start profiler-daemon"  # tests/systemd does that, on a machine of its own.
    for command in commands:
        line = command.removeprefix("sudo ").replace("/opt/profiler-daemon", str(prefix))
        if line.endswith("service install"):
            (next(prefix.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
            line += f" --root {folder}/root"
        shell = ["sh", "-c", line]
        run(shell if command.startswith("sudo ") else as_user(USER, shell), cwd=clone, env=environment, umask=0o022)
    assert f"{prefix}/bin/python" in (folder / "root/etc/systemd/system/profiler-daemon.service").read_text()
    assert run(["find", clone, "-not", "-uid", USER]).stdout == ""

    for target in (
        ".venv/.product",
        "clean",
    ):  # The first is the part of `make demo` that writes to the clone's source.
        run(as_user(USER, ["make", target]), cwd=clone, env=environment)
    assert run(as_user(USER, ["git", "status", "--short", "--ignored"]), cwd=clone).stdout == ""


def test_the_import_is_light():
    code = "import sys, profiler_daemon; print({'torch', 'numpy', 'msgpack'} & sys.modules.keys())"
    assert run([sys.executable, "-c", code]).stdout == "set()\n"
