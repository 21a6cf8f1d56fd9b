"""The reader on aarch64, in QEMU. tests/kernels has it under Yama."""

import json
import re
from pathlib import Path

import pytest

from profiler_daemon.records import STACK_STATES
from support import arm_machine, needs_program

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]
GUEST = Path(__file__).with_name("guest.py")


def check(console, machine):
    result = re.search(r"RESULT (\{.*\})", console)
    assert result, console[-5000:]
    result = json.loads(result[1])
    seen = {(function, STACK_STATES[state]) for function, state in result["seen"]}
    assert (result["machine"], result["trouble"]) == (machine, "")
    assert seen >= {("in_a_child", "sleep"), ("hog", "running"), ("wants_the_gil", "gil")}


@needs_program("qemu-system-aarch64", "qemu-system-arm")
def test_aarch64(tmp_path):
    if not arm_machine.has_packages():
        pytest.skip("needs the package sources of Debian 12")
    check(arm_machine.run_script(tmp_path, [GUEST], is_counting=False), "aarch64")
