"""Hosts that misbehave, played by scripts in place of ssh."""

import json
import shlex
import sys

import pytest

from profiler_daemon.capture.request import CaptureRequest
from profiler_daemon.fleet import capture, launch, manifest, messages
from profiler_daemon.units import HOUR, MINUTE, SECOND
from support import cli, run, wait_for
from support.jobs import running

PLAYER = """
import os, sys, time, zlib
from profiler_daemon.fleet.messages import *
def send(message):
    os.write(1, encode(message))
def whole():
    send(File(key, ".pt.trace.json", 2)); send(Chunk(zlib.compress(b"{}"))); send(Result(key, None, None, None, []))
key, skew, act = sys.argv[1:]
os.write(1, b"Welcome!\\nNo newline")
for message in read(sys.stdin.buffer):
    if isinstance(message, Order):
        exec(act)
    else:
        answers = {Ask: Hello(VERSION), Ping: Pong(time.time_ns() + int(skew))}
        send(answers.get(type(message), Ranks([Rank(key, 5, 0, "attached")])))
"""
HALF = "send(File(key, '.pt.trace.json', 4)); send(Chunk(zlib.compress(b'{}')))"


def player(key, act="whole()", skew=0):
    return [sys.executable, "-c", PLAYER, key, str(skew), act]


def gather(folder, commands, timeout=MINUTE, socket=None, fanout=64):
    ask = messages.Ask(None, socket, None, timeout, False, False)
    request = CaptureRequest(timeout=timeout)
    made = capture.Capture(launch.Launcher("ssh", commands, None), ask, request, folder, fanout, print)
    made.run()
    assert not any(session.is_running() for session in made.sessions)
    return manifest.describe(made.sessions, None)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(capture, "PATIENCE", 60)


def test_a_host_can_neither_name_a_file_nor_leave_half_of_one(tmp_path):
    steer = "os.write(1, encode(File(key, '/../../escaped.json', 0)))"
    bomb = "send(File(key, '.pt.trace.json', 1 << 30)); send(Chunk(zlib.compress(bytes(1 << 20))))"
    acts = {"../../good": "whole()", "steer": steer, "cut": f"{HALF}; sys.exit('gone')", "bomb": bomb}
    found = gather(tmp_path / "a/b", {name: player(name, act) for name, act in acts.items()}, fanout=2)
    assert [host["reason"] for host in found["hosts"]] == [None, "failed", "lost", "failed"]
    assert "gone" in found["hosts"][2]["message"]
    (path,) = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert (path.parent, path.read_text(), str(path)) == (tmp_path / "a/b", "{}", found["targets"][0]["file"])


@pytest.mark.system
def test_hosts_that_stall_or_trickle_are_given_up(tmp_path):
    trickle = f"{HALF}\nwhile True: send(Beat('sending')); time.sleep(0.1)"
    acts = {"good": "whole()", "also": "whole()", "stall": f"{HALF}; time.sleep(600)", "trickle": trickle}
    found = gather(tmp_path, {name: player(name, act) for name, act in acts.items()}, timeout=5 * SECOND)
    assert [host["reason"] for host in found["hosts"]] == [None, None, "timed_out", "timed_out"]
    assert len(list(tmp_path.iterdir())) == 2


def test_a_host_that_never_answers_times_out(tmp_path):
    assert gather(tmp_path, {"mute": ["sleep", "600"]}, timeout=SECOND // 5)["hosts"][0]["reason"] == "timed_out"


def test_a_clocks_offset_lies_within_its_uncertainty(tmp_path):
    (host,) = gather(tmp_path, {"behind": player("a", skew=-HOUR)})["hosts"]
    assert abs(host["clock_offset_ns"] + HOUR) <= host["clock_uncertainty_ns"] < MINUTE


@pytest.mark.parametrize(
    ("result", "status", "warning"),
    [
        (["any words", True], 3, "1 of 1 ranks missed the common steps"),
        (["Step 1 had passed, so it starts", False], 0, None),
        (["any words", None], 0, None),
        (["Step 1 had passed, so it starts", None], 3, "1 of 1 ranks missed the common steps"),
    ],
)
def test_a_field_says_that_steps_were_missed_if_the_host_has_it(tmp_path, monkeypatch, result, status, warning):
    note, missed = result
    sent = {"type": "Result", "key": "a", "reason": None, "message": None, "pause_ms": None, "notes": [note]}
    sent |= {} if missed is None else {"missed_steps": missed}  # Version 0.1.0 has no such key.
    act = f"send(File(key, '.pt.trace.json', 2)); send(Chunk(zlib.compress(b'{{}}'))); send({sent!r})"
    (tmp_path / "ssh").write_text(f"#!/bin/sh\nexec {shlex.join(player('a', act))}\n")
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    words = ["--hosts", "played", "--steps", 2, "--start-step", 1, "--json", "-o", tmp_path / "out"]
    done = cli("fleet", "trace", *words, check=False)
    assert (done.returncode, bool(json.loads(done.stdout)["targets"][0]["missed_steps"])) == (status, status == 3)
    assert warning in done.stderr if warning else "warning" not in done.stderr


def test_two_names_of_one_machine_capture_its_job_once(tmp_path, shared_daemon, monkeypatch):
    monkeypatch.setenv("PROFILER_DAEMON_SOCKET", shared_daemon.socket)
    agent = launch.agent_command(None)
    with running("import profiler_daemon; profiler_daemon.attach(); input()"):
        wait_for(lambda: any(job["kind"] == "attached" for job in shared_daemon.status()["jobs"]))
        monkeypatch.setenv("PROFILER_DAEMON_SOCKET", "/nonexistent/other.sock")
        found = gather(tmp_path, {"name": agent, "alias": agent}, socket=shared_daemon.socket)
    assert [host["reason"] for host in found["hosts"]] == [None, None]
    assert [target["file"] for target in found["targets"]] == list(map(str, tmp_path.iterdir()))


def test_without_this_python_the_command_comes_from_the_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no such/python")
    missing = run(launch.agent_command(None), env={"PATH": tmp_path}, check=False)
    assert (
        launch.Launcher("ssh", {}, None).explain_exit(missing.returncode, missing.stderr, False)[0] == "not_installed"
    )
    (tmp_path / "profiler-daemon").symlink_to("/bin/echo")
    assert run(launch.agent_command(None), env={"PATH": tmp_path}).stdout == "fleet-agent\n"


@pytest.mark.parametrize(
    ("words", "status", "why"),
    [
        (["--hosts=-oProxyCommand=id"], 2, "is not a host name"),
        (["--job=--prolog=id"], 1, "is not a Slurm job id"),
        ([], 2, "give --job, --hosts, or both"),
    ],
)
def test_refusals(tmp_path, words, status, why):
    done = cli("fleet", "trace", *words, "-o", tmp_path / "out", check=False)
    assert (done.returncode, why in done.stderr, list(tmp_path.iterdir())) == (status, True, [])
