"""Each command in the manual is parsed by the real parser, and is run unless a rule here or its page says why not.

support/manual.py lists the comments that a page can put beside a command.
"""

import argparse
import functools
import gzip
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from profiler_daemon.cli import COMMANDS, build_parser
from support import COMMAND, ROOT, cli, needs_perf, wait_for
from support.manual import MARKERS, PAGES, code_in, commands, markers_in, name_of, prose
from support.training import TRAINER, training

NOT_RUN = {
    "fleet": "it needs Slurm, sshd or Prometheus, which the tests in tests/fleet start",
    "service": "it changes the machine, so tests/systemd runs it in a container",
    "serve": "it never ends. The daemon that the other commands use here is started with it",
}
JOB_ID = "8812"
RUNS = ROOT / "tests/report/runs"
SCRIPT = """
import gc
gc.disable()  # Collections are a third of the time that torch takes to start and to end.
import torch

torch.set_num_threads(1)

def predict(batch):
    return model(batch).sum()

model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
gc.freeze()
gc.enable()
for _ in range(40):
    loss = predict(torch.randn(8, 64))
"""
TRAINING = "    loss.backward()\n    optimizer.step()\n"


@functools.cache
def parser():
    return build_parser(list(COMMANDS))


def subcommand(words):
    """The parser of the subcommand that the words begin with, and the words after its name."""
    found, rest = parser(), list(words)
    while rest and (actions := [each for each in found._actions if isinstance(each, argparse._SubParsersAction)]):
        if rest[0] not in actions[0].choices:
            break
        found = actions[0].choices[rest.pop(0)]
    return found, rest


def parse_error(words):
    try:
        parser().parse_args(words)
    except SystemExit as stop:
        return bool(stop.code)
    return False


def is_mention(command):
    """A name in a sentence, as in "`profiler-daemon trace` captures it", that cannot run without more words."""
    return (
        command.is_inline
        and not subcommand(command.words)[1]
        and (command.words == ("run",) or parse_error(command.words))
    )


def why_not_run(command):
    if "not run" in command.markers:
        return command.markers["not run"]
    if command.is_inline and (
        is_mention(command) or any(re.fullmatch(r"[A-Z]{2,}(\.\w+)*", each) for each in command.words)
    ):
        return "it is a name or a pattern in a sentence"
    return NOT_RUN.get(command.words[0])


def to_run(page):
    return [command for command in commands(page) if not why_not_run(command)]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_command_parses(page):
    whole = [each for each in commands(page) if not is_mention(each)]
    assert [
        str(each) for each in whole if parse_error([re.sub(r"^\[(.*)\]$", r"\1", word) for word in each.words])
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_flag_that_follows_a_commands_name_is_that_commands(page):
    """Also in a part of a command, such as `record --last 5m`, and in a heading's pattern."""
    wrong = []
    for code in code_in(prose(page)):
        own = code.removeprefix("profiler-daemon ").partition(" -- ")[0]
        if own.partition(" ")[0] in COMMANDS:
            known = subcommand(own.split())[0]._option_string_actions
            wrong += [f"{flag} in {code}" for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", own) if flag not in known]
    assert wrong == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_each_marker_is_known_has_a_value_and_belongs_to_a_command(page):
    written = {item for line in page.read_text().splitlines() for item in markers_in(line).items()}
    used = {item for command in commands(page) for item in command.markers.items()}
    assert [(key, value) for key, value in written if key not in MARKERS or not value or (key, value) not in used] == []


def test_commands_are_found_in_each_form_and_a_new_one_is_run(tmp_path):
    (tmp_path / "a.md").write_text(
        "```sh\nA=1 sudo /opt/bin/profiler-daemon top \\\n  --once | head  # why\n"
        "systemctl stop profiler-daemon now\n```\n"
        "<!-- not run: no GPU -->\n```console\n$ python -m profiler_daemon report a\nprofiler-daemon says so\n```\n"
        "```yml\n- run: cd a && profiler-daemon fleet stacks --job 1\n```\n"
        "Use `profiler-daemon jobs` or `profiler-daemon trace`.\n"
    )
    assert [(" ".join(each.words), why_not_run(each)) for each in commands(tmp_path / "a.md")] == [
        ("top --once", None),
        ("report a", "no GPU"),
        ("fleet stacks --job 1", NOT_RUN["fleet"]),
        ("jobs", None),
        ("trace", "it is a name or a pattern in a sentence"),
    ]
    assert parse_error(["report", "--htlm", "a"])


@pytest.fixture(scope="module")
def job(shared_daemon):
    """An attached job, which stands for any pid and any job's id in the manual."""
    with training([*TRAINER, "attach"], PROFILER_DAEMON_SOCKET=shared_daemon.socket, SLURM_JOB_ID=JOB_ID) as job:
        listing = functools.partial(cli, "jobs", "--json", "--socket", shared_daemon.socket)
        wait_for(lambda: any(each["steps"] for each in json.loads(listing().stdout)["jobs"]), 60)
        yield job


def take_trace(job, path):
    job.do(f"p = torch.profiler.profile(); p.start(); train(); train(); p.stop(); p.export_chrome_trace({str(path)!r})")


def write_dumps(folder):
    config = {"0": {"name": "0", "desc": "", "ranks": "[0, 1]"}}
    for rank, state in enumerate(("scheduled", "completed")):
        entry = {"process_group": ("0", ""), "profiling_name": "nccl:all_reduce", "collective_seq_id": 7 - rank}
        entry |= {"state": state, "retired": state == "completed"}
        (folder / f"trace_{rank}").write_bytes(pickle.dumps({"pg_config": config, "entries": [entry]}, 2))


def provide(path, job):
    """The input that a page means by this name. A page whose earlier command has written it keeps its own."""
    name, sample = path.name, RUNS / "healthy-lstm-2t-schedule.trace.json.gz"
    if name == "trace.json":
        take_trace(job, path)
    elif name.endswith((".json", ".json.gz")):
        path.write_bytes(sample.read_bytes() if name.endswith(".gz") else gzip.decompress(sample.read_bytes()))
    elif name in ("train.py", "infer.py"):
        path.write_text(SCRIPT + TRAINING * (name == "train.py"))
    elif name.endswith(".yaml"):
        shutil.copy(ROOT / "config/default.yaml", path)
    elif name in ("traces", "before", "after"):
        path.mkdir()
        shutil.copy(sample, path)
    elif name == "dumps":
        path.mkdir()
        write_dumps(path)


def prepare(words, job, folder):
    """The words with the job's pid and id, once the files that they read are there."""
    stand_ins, found = {"--pid": str(job.pid), "--job": JOB_ID}, []
    for before, word in zip(["", *words], words, strict=False):
        if before not in ("-o", "--output", "--html") and "/" not in word.rstrip("/") and not (folder / word).exists():
            provide(folder / word, job)
        found.append(stand_ins.get(before, word))
    return found


def record_a_trace(words, job, folder, environment):
    """The manual records a job while that takes a trace. Ctrl-C then saves the rest of the wait."""
    with subprocess.Popen([*COMMAND, *words], cwd=folder, env=os.environ | environment, stderr=-1, text=True) as record:
        for line in record.stderr:
            if line.startswith("Recording"):
                break
        take_trace(job, folder / "trace.json")
        record.send_signal(signal.SIGINT)
        said = line + record.communicate()[1]
    return subprocess.CompletedProcess(words, record.returncode, "", said)


@needs_perf
@pytest.mark.system
@pytest.mark.parametrize("page", list(filter(to_run, PAGES)), ids=name_of)
def test_the_commands_run(page, job, shared_daemon, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {"PROFILER_DAEMON_SOCKET": shared_daemon.socket, "PATH": programs}
    for command in to_run(page):
        words = prepare(command.words, job, tmp_path)
        if words[0] == "record" and "--duration" in words:
            done = record_a_trace(words, job, tmp_path, environment)
        else:
            done = cli(*words, check=False, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL)
        said = " ".join(f"{done.stdout} {done.stderr}".split())
        assert done.returncode == int(command.markers.get("exit status", 0)), f"{command}\n{said}"
        assert command.markers.get("prints", "") in said, command
        assert "Nothing was captured" not in said or "prints" in command.markers, command
