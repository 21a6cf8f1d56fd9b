"""Starting the agent on hosts through OpenSSH."""

import re
import shlex
import shutil
from collections.abc import Sequence

from profiler_daemon.errors import ProfilerError
from profiler_daemon.fleet.launch import Launcher, Trouble, agent_command, last_words


def through_ssh(
    names: Sequence[str], job: str | None, remote: Sequence[str] | None, config: str | None, options: Sequence[str]
) -> Launcher:
    if not shutil.which("ssh"):
        raise ProfilerError("--hosts needs ssh, which is not on the PATH. Install OpenSSH's client.")
    ssh = ["ssh", "-T", "-x", *(["-F", config] if config else [])]
    for option in (*options, "BatchMode=yes", "ClearAllForwardings=yes", "RemoteCommand=none"):  # The first one holds.
        ssh += ["-o", option]
    line = shlex.join(agent_command(remote))
    return Launcher("ssh", {name: [*ssh, "--", name, line] for name in names}, job, explain=_explain)


def _explain(_: int | None, stderr: str) -> Trouble | None:
    if re.search("Permission denied \\(|Host key verification", stderr):
        return Trouble("unreachable", f"{last_words(stderr)}. `ssh HOST true` must work without a question.")
    return None
