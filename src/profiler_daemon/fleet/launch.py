"""What ssh, Slurm and kubectl have in common: a command line for each host. None holds the user's request."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from profiler_daemon.fleet.messages import AGENT

DEFAULT_FANOUT = 64
# $0 is this installation's Python. In /, no file of the user's can shadow a module.
_FIND_AGENT = (
    'cd /; try() { "$1" -c "import profiler_daemon" </dev/null >/dev/null 2>&1 && '
    f'exec "$1" -m profiler_daemon {AGENT}; }}; '
    f'try "$0"; command -v profiler-daemon >/dev/null || try python3; exec profiler-daemon {AGENT}'
)


class Trouble(NamedTuple):
    reason: str
    message: str


@dataclass
class Launcher:
    program: str
    commands: dict[str, list[str]]  # By host. A pod counts as a host.
    job: str | None
    environment: dict[str, str] | None = None
    # From the status and the stderr of a command whose agent never answered, if this program has words of its own.
    explain: Callable[[int | None, str], Trouble | None] = lambda *_: None
    unusable: dict[str, Trouble] = field(default_factory=dict)  # Hosts whose commands are not worth running.
    group: str | None = None  # The id for ranks that were picked together, if they have none in common.
    has_pods: bool = False
    advice: dict[str, str] = field(default_factory=dict)  # By reason: what to add to a host's message.

    def advised(self, reason: str, message: str) -> Trouble:
        return Trouble(reason, f"{message} {self.advice[reason]}" if reason in self.advice else message)

    def explain_exit(self, status: int | None, stderr: str, has_answered: bool) -> Trouble:
        """For a command that ended before its work did."""
        said = last_words(stderr) or f"{self.program} ended with status {status}"
        if has_answered:
            return Trouble("lost", f"the connection ended early: {said}.")
        if own := self.explain(status, stderr):
            return own
        if status in (126, 127):
            return Trouble(
                "not_installed",
                f"profiler-daemon was not found there ({said}). Install it at the same path as here, "
                "or on the PATH of a shell that is no login shell, or name it with --remote-command.",
            )
        if "invalid choice" in stderr and AGENT in stderr:
            return Trouble(
                "not_installed", "its profiler-daemon is too old for this. Upgrade it, or use --remote-command."
            )
        return Trouble("unreachable", f"{said}.")


def agent_command(remote: Sequence[str] | None) -> list[str]:
    if remote:
        return ["/bin/sh", "-c", f'exec "$@" {AGENT}', "sh", *remote]
    return ["/bin/sh", "-c", _FIND_AGENT, sys.executable]


def last_words(stderr: str) -> str:
    lines = [line.strip() for line in stderr.splitlines() if line.strip()]
    return " ".join(lines[-2:])[-400:].rstrip(".")
