from functools import partial

import pytest

from support import COMMAND, OTHER_USER, USER, as_user, needs_root, run
from support.daemons import load, of_type
from support.jobs import IDLE, running

pytestmark = needs_root


def record_as(uid, daemon, folder, *words):
    path = folder / "run.msgpack"
    command = [*COMMAND, "record", "--socket", daemon.socket, "--duration", "200ms", "-o", path, *words]
    done = run(as_user(uid, command), check=False)
    return done, load(path) if path.exists() else None


def test_a_user_follows_their_own_process(daemon, folder):
    with running(IDLE, partial(as_user, USER)) as job:
        _, records = record_as(USER, daemon, folder, "--pid", job.pid)
    assert {task["process"] for task in of_type(records, "task")} == {job.pid}


@pytest.mark.parametrize("owner", [0, OTHER_USER], ids=["root", "other"])
def test_a_user_cannot_follow_anothers(daemon, folder, owner):
    with running(IDLE, partial(as_user, owner)) as job:
        done, records = record_as(USER, daemon, folder, "--pid", job.pid)
    assert (done.returncode, records) == (1, None)
    assert f"process {job.pid} is not yours" in done.stderr


def test_a_child_of_another_owner_is_left_out(daemon, folder):
    code = f"import os\nif os.fork(): os.setuid({USER}); os.execv('/bin/cat', ['cat'])\nos.read(0, 1)"
    with running(code) as job:
        _, mine = record_as(USER, daemon, folder, "--pid", job.pid)
        _, everything = record_as(0, daemon, folder, "--pid", job.pid)
    assert {task["process"] for task in of_type(mine, "task")} == {job.pid}
    assert len({task["process"] for task in of_type(everything, "task")}) == 2
