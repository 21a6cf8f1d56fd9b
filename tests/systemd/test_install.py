"""`service install --root`, and what it checks about an installation."""

import os
import stat
from pathlib import Path

import pytest

from profiler_daemon.errors import ProfilerError
from profiler_daemon.systemd import installation, render
from profiler_daemon.systemd.installation import Installation
from profiler_daemon.systemd.installer import Installer
from support import ROOT, USER, cli, needs_root

CONFIG = "etc/profiler-daemon/config.yaml"
SERVICE = "etc/systemd/system/profiler-daemon.service"


def files(root):
    return {str(path.relative_to(root)): path.stat().st_ino for path in root.rglob("*") if not path.is_dir()}


@pytest.fixture
def venv(folder):
    """The outline of an installation, readable by all."""
    top = folder / "venv"
    (top / "lib").mkdir(parents=True)
    for name in ("python", "lib/module.py", "lib/other.pth"):
        (top / name).touch()
    for path in (top, *top.rglob("*")):
        path.chmod(0o755)
    return Installation(top / "python", frozenset({top}), frozenset({top / "lib"}), frozenset({top / "lib/module.py"}))


@pytest.mark.system
def test_an_edited_config_outlasts_installing_again_and_uninstalling(tmp_path):
    cli("service", "install", "--sys-admin", "--root", tmp_path, umask=0o077)
    written = files(tmp_path)
    assert set(written) == {
        CONFIG,
        SERVICE,
        f"{SERVICE}.d/sys-admin.conf",
        "etc/systemd/system/profiler-daemon.socket",
        "etc/sysusers.d/profiler-daemon.conf",
    }
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o644, 0o755}
    assert (tmp_path / CONFIG).read_text() == (ROOT / "config/default.yaml").read_text()

    (tmp_path / CONFIG).write_text("sockit: /run/mine.sock\n")
    assert "config.yaml:1: sockit" in cli("service", "install", "--root", tmp_path).stderr
    assert files(tmp_path) == written

    assert f"kept {tmp_path / CONFIG}" in cli("service", "uninstall", "--root", tmp_path).stdout
    assert list(files(tmp_path)) == [CONFIG]
    assert (tmp_path / CONFIG).read_text() == "sockit: /run/mine.sock\n"


def test_a_masked_unit_is_refused_before_anything_is_written(tmp_path):
    (tmp_path / SERVICE).parent.mkdir(parents=True)
    (tmp_path / SERVICE).symlink_to(os.devnull)
    refused = cli("service", "install", "--root", tmp_path, check=False)
    assert (refused.returncode, "systemctl unmask" in refused.stderr) == (1, True)
    assert list(files(tmp_path)) == [SERVICE]


def test_code_that_only_the_environment_supplies_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(installation, "_PACKAGE", tmp_path)
    with pytest.raises(ProfilerError, match="ignores PYTHONPATH"):
        installation.find()


@pytest.mark.parametrize("name", ["it's", 'a"b', "a\\b", "a:b", "a\nb"])
def test_a_path_that_a_unit_cannot_hold_is_refused(name):
    with pytest.raises(ProfilerError, match="plainer path"):
        render.service_unit(Installation(Path("/", name), frozenset(), frozenset(), frozenset()))


@pytest.mark.parametrize("closed", ["", "lib", "lib/module.py"])
def test_an_installation_that_is_closed_inside_is_refused(venv, closed):
    venv.check_readable()
    (venv.python.parent / closed).chmod(0o750)
    with pytest.raises(ProfilerError, match=r"chmod -R o\+rX"):
        venv.check_readable()


@needs_root
@pytest.mark.parametrize("name", ["..", "", "lib", "lib/other.pth"])
@pytest.mark.parametrize(
    ("owner", "group", "mode"), [(USER, 0, 0o755), (0, USER, 0o775), (0, 0, 0o757)], ids=["owner", "group", "anyone"]
)
def test_a_path_that_another_user_can_change_is_found(venv, name, owner, group, mode):
    assert venv.writable_by_others() is None
    path = (venv.python.parent / name).resolve()
    os.chown(path, owner, group)
    path.chmod(mode)
    assert venv.writable_by_others() == path


@needs_root
def test_the_command_warns_of_such_a_path(venv, monkeypatch, tmp_path):
    os.chown(venv.python.parent, USER, USER)
    monkeypatch.setattr(installation, "find", lambda: venv)
    with pytest.warns(UserWarning, match=f"can change {venv.python.parent}, and so run code"):
        Installer(tmp_path, print).install(None)
