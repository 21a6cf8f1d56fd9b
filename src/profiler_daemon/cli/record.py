import argparse
import contextlib
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import msgpack

from profiler_daemon import records
from profiler_daemon.cli import common
from profiler_daemon.client.connection import service_path
from profiler_daemon.client.history import recall
from profiler_daemon.client.recording import shortfall
from profiler_daemon.client.subscriber import Subscriber
from profiler_daemon.errors import ProfilerError, describe, warn
from profiler_daemon.files import write_whole
from profiler_daemon.units import SECOND, format_duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pid", type=common.pid, help="follow this process and its children (default: the host alone)")
    parser.add_argument("--events", metavar="A,B", type=common.events, help="`perf list` names")
    when = parser.add_mutually_exclusive_group(required=True)
    when.add_argument("--duration", metavar="D", type=common.duration, help="from now on, such as 500ms or 2m")
    when.add_argument("--last", metavar="D", type=common.duration, help="from the daemon's history, such as 5m")
    parser.add_argument("--interval", metavar="D", type=common.duration, help="between readings (default: 100ms)")
    parser.add_argument("-o", "--output", metavar="FILE", required=True)
    common.add_socket(parser)


def run(arguments: argparse.Namespace) -> None:
    with write_whole(arguments.output) as file:  # First, so that a bad path does not cost a recording.
        (_recall if arguments.last else _record)(arguments, file)
    print(arguments.output)


def _recall(arguments: argparse.Namespace, file: BinaryIO) -> None:
    if arguments.events is not None or arguments.interval:
        arguments.parser.error("history holds what the daemon's config chose. Leave out --events and --interval.")
    saw_process = False
    gaps = []
    for record in recall(service_path(arguments.socket), arguments.last, arguments.pid):
        file.write(records.pack(record))
        saw_process |= record["type"] == "task"
        if record["type"] == "gap":
            gaps.append(record)
        if record["type"] == "note" and record["span"] < arguments.last - 3 * SECOND:
            warn(
                f"history holds only the last {record['span'] / SECOND:.0f} s. It goes back to where {record['bound']}."
            )
    if arguments.pid and not saw_process:
        warn(f"history holds only the host: process {arguments.pid} was neither followed nor among the busiest.")
    _tell_lost_steps(gaps)


def _record(arguments: argparse.Namespace, file: BinaryIO) -> None:
    request: records.Record = {"type": "subscribe", "follow": arguments.pid is not None}
    request |= {key: value for key in ("pid", "events", "interval") if (value := getattr(arguments, key)) is not None}
    subscriber = Subscriber(request, service_path(arguments.socket))
    subscriber.settled.wait()
    if not subscriber.was_subscribed:
        raise ProfilerError(describe(subscriber.error or ProfilerError("the daemon did not answer.")))
    if subscriber.fell_back:
        warn(f"{subscriber.fell_back} Using a private daemon.")
    elif subscriber.is_private:
        common.say(f"No daemon is listening on {service_path(arguments.socket)}. Using a private one.")
    if missing := shortfall(subscriber.unavailable, arguments.events):
        warn(missing)
    what = f"process {arguments.pid}" if arguments.pid else "the host"
    for number in (signal.SIGINT, signal.SIGTERM):  # A shell starts background commands with SIGINT ignored.
        signal.signal(number, signal.default_int_handler)
    start = time.monotonic()
    with contextlib.suppress(KeyboardInterrupt):
        common.say(f"Recording {what} for {format_duration(arguments.duration)}. Ctrl-C stops early, and saves.")
        if subscriber.finished.wait(min(arguments.duration / SECOND, threading.TIMEOUT_MAX)):
            why = describe(subscriber.error) if subscriber.error else f"{what} has exited"
            common.say(f"Stopped after {time.monotonic() - start:.1f} s: {why}")
    subscriber.stop()
    subscriber.spool.seal([records.hello(), *subscriber.gaps])
    for gap in subscriber.gaps:
        warn(f"the recording has a gap: {gap['reason']}")
    file.writelines(subscriber.spool.blocks())
    if shed := subscriber.unavailable.get(records.SHED):
        warn(f"some threads were not followed: {shed}")
    if subscriber.lost and (others := subscriber.lost - _tell_lost_steps(_gaps_in(subscriber.spool.blocks()))):
        warn(f"{others:,} samples were lost. A merge marks where.")


def _gaps_in(blocks: Iterable[bytes]) -> Iterator[records.Record]:
    unpacker = msgpack.Unpacker()
    for block in blocks:
        unpacker.feed(block)
        yield from (record for record in unpacker if record["type"] == "gap")


def _tell_lost_steps(gaps: Iterable[records.Record]) -> int:
    """Returns how many there were."""
    lost: Counter[str] = Counter()
    for gap in gaps:
        if gap["source"] == "steps":
            lost[gap["reason"]] += gap["count"]
    for reason, count in lost.most_common():
        warn(f"{count:,} {'steps were' if count > 1 else 'step was'} lost: {reason}.")
    return lost.total()
