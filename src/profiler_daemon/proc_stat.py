"""A process's or a thread's line in /proc/PID/stat."""

import contextlib

# Places among the fields after its name. proc_pid_stat(5) numbers them from 3.
STATE, PARENT, FLAGS, USER_TICKS, SYSTEM_TICKS, START_TICKS, WCHAN, EXIT_STATUS = 0, 1, 6, 11, 12, 19, 32, 49


def read(pid: int | str) -> tuple[str, list[bytes]]:
    """Its name, and the fields after that. There are none once it has gone."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        name, _, fields = file.read().partition(b" (")[2].rpartition(b") ")  # A name may hold spaces and brackets.
        return name.decode(errors="replace"), fields.split()
    return "", []
