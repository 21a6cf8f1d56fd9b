"""Putting one question to the daemons of many hosts."""

import contextlib
import io
import os
import signal
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgpack
import msgspec

from profiler_daemon.errors import describe
from profiler_daemon.fleet import messages
from profiler_daemon.fleet.launch import Launcher
from profiler_daemon.records import Record
from profiler_daemon.units import SECOND, format_duration

POD_KEY = "reached_in"  # Of a record that came through kubectl: its pod's NAMESPACE/NAME.


class Answer(NamedTuple):
    host: str
    records: list[Record]
    reason: str = ""  # If it failed.
    message: str = ""


def gather(launcher: Launcher, ask: messages.Ask, question: messages.Question, fanout: int) -> list[Answer]:
    """A host that fails costs no other its answer."""
    orders, started = messages.encode(ask) + messages.encode(question), list[subprocess.Popen[bytes]]()

    def of_host(host: str) -> Answer:
        if trouble := launcher.unusable.get(host):
            return Answer(host, [], *trouble)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        try:
            process = subprocess.Popen(
                launcher.commands[host], env=launcher.environment, start_new_session=True, **pipes
            )  # type: ignore[call-overload]
        except OSError as error:
            return Answer(host, [], "failed", f"cannot run {launcher.program}: {describe(error)}.")
        started.append(process)
        with process:
            try:
                output, errors = process.communicate(orders, ask.timeout / SECOND)
            except subprocess.TimeoutExpired:
                _end(process)
                return Answer(
                    host, [], "timed_out", f"it did not answer in {format_duration(ask.timeout)}. Raise --timeout."
                )
        said, has_answered = errors.decode(errors="replace"), b"Hello" in output
        answer = _read(host, output) or Answer(host, [], *launcher.explain_exit(process.returncode, said, has_answered))
        for record in answer.records if launcher.has_pods else ():
            record[POD_KEY] = host
        return answer._replace(message=launcher.advised(answer.reason, answer.message).message)

    pool = ThreadPoolExecutor(fanout)
    try:
        return list(pool.map(of_host, launcher.commands))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for process in (each for each in started if each.returncode is None):
            _end(process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(1)
            return


def _read(host: str, output: bytes) -> Answer | None:
    """None if it is cut short."""
    unpacker = msgpack.Unpacker(max_buffer_size=0)
    try:
        for message in messages.read(io.BytesIO(output)):
            if isinstance(message, messages.Failure):
                is_too_old = "Question" in message.message  # It could not decode one.
                return Answer(host, [], message.reason, messages.UNEXPECTED if is_too_old else message.message)
            if isinstance(message, messages.Chunk):
                unpacker.feed(zlib.decompressobj().decompress(message.packed, messages.CHUNK))
            elif isinstance(message, messages.Answered):
                return Answer(host, list(unpacker))
    except (msgspec.DecodeError, zlib.error, ValueError):
        return Answer(host, [], "failed", messages.UNEXPECTED)
    return None
