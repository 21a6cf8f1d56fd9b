"""The reader under Yama, and on aarch64, each in QEMU."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

from profiler_daemon.records import STACK_STATES
from support import ROOT, SHARED, arm_machine, needs_program, needs_root, needs_shared, run

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]
GUEST = Path(__file__).with_name("guest.py")


def check(console, machine):
    result = re.search(r"RESULT (\{.*\})", console)
    assert result, console[-5000:]
    result = json.loads(result[1])
    seen = {(function, STACK_STATES[state]) for function, state in result["seen"]}
    assert (result["machine"], result["trouble"]) == (machine, "")
    assert seen >= {("in_a_child", "sleep"), ("hog", "running"), ("wants_the_gil", "gil")}


@needs_root
@needs_shared
@needs_program("qemu-system-x86_64", "qemu-system-x86")
def test_an_ordinary_user_under_yama():

    packages = Path(importlib.util.find_spec("msgpack").origin).parents[1]
    script = (
        f"cp -rL {ROOT}/src/profiler_daemon {packages}/msgpack {GUEST} /dev/shm && chmod 1777 /tmp && "
        "echo 1 > /proc/sys/kernel/yama/ptrace_scope && cd /dev/shm && /usr/bin/python3 guest.py"
    )
    check(run([SHARED / "recipes/other-kernel.sh", "sh", "-c", script], timeout=600).stdout, "x86_64")


@needs_program("qemu-system-aarch64", "qemu-system-arm")
def test_aarch64(tmp_path):
    if not arm_machine.has_packages():
        pytest.skip("needs the package sources of Debian 12")
    check(arm_machine.run_script(tmp_path, [GUEST], is_counting=False), "aarch64")
