"""`run` ends as its command did, and says so when that was by a signal."""

import os
import signal
import subprocess

import pytest

from support import COMMAND, cli


def run_words(daemon, folder, script):
    return ["run", "--socket", daemon.socket, "-o", str(folder), "--", "sh", "-c", script]


def test_a_fatal_signal_is_named_and_not_taken_for_a_job_with_no_torch(shared_daemon, tmp_path):
    done = cli(*run_words(shared_daemon, tmp_path, "kill -KILL $$"), check=False)
    assert done.returncode == -signal.SIGKILL
    assert done.stderr.splitlines() == [
        "Nothing was captured: the command was ended by a signal, before any capture began.",
        "The command was ended by signal 9 (Killed).",
    ]


@pytest.mark.parametrize(("script", "status"), [("exit 42", 42), ("kill -KILL $$", -signal.SIGKILL)])
def test_the_status_is_the_commands_though_nobody_reads_the_output(shared_daemon, tmp_path, script, status):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run([*COMMAND, *run_words(shared_daemon, tmp_path, script)], stdout=pipe, stderr=pipe)
    assert done.returncode == status
