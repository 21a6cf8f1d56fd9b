"""Runs each job in a process of its own, under one real daemon, and cleans up after it."""

import contextlib
import dataclasses
import gc
import json
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from benchmarks.daemons import daemon
from benchmarks.scorecard.faults import FAULTS
from benchmarks.scorecard.job import Job
from tests.support.nvml import StandIn, build

ROOT = Path(__file__).parents[2]
XLA_PYTHON = ROOT / ".venv-xla/bin/python"
TIMEOUT_S = 60  # For one run.


def _train(run, rank, faults, folder, store):
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if any(plant.cause == "xla_compile" for plant in run.plants):
        os.environ.update(PYTHONPATH=f"{ROOT}:{ROOT / 'src'}", PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")
        words = [XLA_PYTHON, "-m", "benchmarks.scorecard.xla_job", json.dumps(dataclasses.asdict(run)), folder]
        # With no network, it cannot ask a cloud's metadata service where it is.
        os.execvp("unshare", ["unshare", "--net", *words])
    if run.ranks > 1:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(run.ranks), GLOO_SOCKET_IFNAME="lo")
        torch.distributed.init_process_group("gloo", store.as_uri(), world_size=run.ranks, rank=rank)
    Job(run, faults if rank == run.planted_rank else []).record(folder)
    if run.ranks > 1:
        torch.distributed.barrier()


def _end(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def _record_one(run, folder, gpu):
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        faults = [FAULTS[plant.cause](plant, run) for plant in run.plants]
        for fault in faults:
            fault.surround(stack, gpu)
        store, processes = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store"), []
        for rank in range(run.ranks):
            process = multiprocessing.get_context("fork").Process(
                target=_train, args=(run, rank, faults, scratch, store)
            )
            process.start()
            stack.callback(_end, process)
            processes.append(process)
        for process in processes:
            process.join(TIMEOUT_S)
            if process.exitcode != 0:
                raise OSError("its job timed out" if process.exitcode is None else f"its job exited {process.exitcode}")
        shutil.rmtree(folder / run.name, ignore_errors=True)
        for path in sorted(scratch.iterdir()):  # The truth comes last, so it never names a missing file.
            path.replace(folder / path.name)


def _summary(notes):
    truths = (f"{each['cause']} {each['strength']:+.0%}" for each in notes["truth"])
    return ", ".join([f"step {notes['usual'] * 1e3:.1f} ms", *truths])


def record(runs, folder):
    """Whether all were recorded. One that was not leaves a note, which the judge counts."""
    folder.mkdir(parents=True, exist_ok=True)
    is_whole = True
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        nvml = StandIn(build(scratch), scratch)
        with mock.patch.dict(os.environ, nvml.environment):
            served = stack.enter_context(daemon())
        stack.enter_context(mock.patch.dict(os.environ, PROFILER_DAEMON_SOCKET=served.socket))
        gc.collect()  # Else every job would inherit the same nearly due collection.
        for run in runs:
            start, notes = time.monotonic(), folder / f"{run.name}.truth.json"
            try:
                _record_one(run, folder.resolve(), nvml.control)
                outcome = _summary(json.loads(notes.read_text()))
            except OSError as error:
                is_whole, outcome = False, f"not recorded: {error}"
                notes.write_text(json.dumps({"run": dataclasses.asdict(run), "error": str(error)}))
            print(f"{run.name}: {outcome} ({time.monotonic() - start:.1f} s)", file=sys.stderr, flush=True)
    return is_whole
