"""The command line. Each command is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import atexit
import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from profiler_daemon import __version__
from profiler_daemon.cli.common import discard, say
from profiler_daemon.errors import ProfilerError, describe

COMMANDS = {
    "serve": "run the daemon in the foreground",
    "record": "save a recording of the host, or of a process and its children",
    "merge": "put a recording's counters into a trace",
    "report": "say why steps were slow",
    "compare": "say whether one run is slower than another, and where",
    "export": "convert traces for XProf, to Parquet tables, or to stacks for other viewers",
    "trace": "capture running jobs, and write a merged trace for each process",
    "run": "run an unchanged script, and capture some of its steps",
    "stacks": "show where every thread of a job is now, and whether it is hung",
    "jobs": "list your jobs in the journal, running or ended",
    "captures": "list or fetch what the daemon's rules have saved",
    "fleet": "rank a fleet's hosts, or capture or explain a job on all of them",
    "status": "show the daemon's collectors, jobs and history",
    "top": "watch jobs, their threads' states and their counters",
    "doctor": "check what this machine permits, and say how to get the rest",
    "events": "list the events that this machine can count",
    "service": "install or remove the systemd service",
    "config": "check a config file, or show the settings in force",
}
_WITH_NUMPY = ("report", "compare", "export", "merge", "stacks")


def build_parser(commands: Sequence[str]) -> argparse.ArgumentParser:
    """Only the modules of `commands` are imported: the daemon must not load numpy."""
    parser = argparse.ArgumentParser(prog="profiler-daemon", description="Tells why a training step was slow.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("--socket", metavar="PATH", help="the daemon's socket; also taken after the command")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in commands:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run, parser=subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words == ["fleet-agent"]:  # What `fleet trace` runs on each host. It is no command for people.
        importlib.import_module(f"{__name__}.fleet_agent").main()
    named = [
        word for before, word in zip(["", *words], words, strict=False) if word in COMMANDS and before != "--socket"
    ]
    if argv is None and named and named[0] in _WITH_NUMPY:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # It would start a thread that spins for each CPU.
        gc.set_threshold(100_000)  # Collections among imports, and at exit, are a tenth of a small report's time.
        atexit.register(gc.freeze)
    arguments = build_parser(named[:1]).parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {str(message).removeprefix('profiler-daemon: ')}")
    try:
        status: int = arguments.run(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:
        discard(sys.stdout)
        return 0
    except (ProfilerError, OSError) as error:
        say(describe(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return status
