"""Where every thread of a process tree is now, and whether it moves. hangs/model.py describes the record."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from profiler_daemon import clock, exits, proc_stat
from profiler_daemon.proc_stat import FLAGS, PARENT, START_TICKS, STATE, SYSTEM_TICKS, USER_TICKS
from profiler_daemon.records import STACK_STATES, Record
from profiler_daemon.stacks import waits
from profiler_daemon.stacks.interpreter import Stack
from profiler_daemon.stacks.memory import TornError
from profiler_daemon.stacks.process import PythonProcess, Sample, Thread
from profiler_daemon.stacks.tree import MOST_PROCESSES, Tree
from profiler_daemon.units import SECOND

ROUNDS = 14
_PAUSE = 0.05
_FORKED_WITHOUT_EXEC = 0x40
_MOST_LINES = 3  # Of one function. A loop over more of them is at work.
_MOSTLY = 0.85


def place_of(stack: Stack) -> object:
    """A stack, less its innermost line."""
    return stack[0][:2], stack[1:]


def is_still(stacks: Sequence[Stack]) -> bool:
    """A loop that polls is seen elsewhere now and then."""
    place, count = Counter(map(place_of, stacks)).most_common(1)[0]
    return (
        count >= _MOSTLY * len(stacks) and len({each[0] for each in stacks if place_of(each) == place}) <= _MOST_LINES
    )


def take(tree: Tree, names: dict[tuple[int, int], str], wait: Callable[[float], object] = time.sleep) -> list[Record]:
    """The root first. It takes 0.7 s, and `wait` is called for most of that."""
    start = clock.now()
    tree.look(start)
    pids = [tree.root, *list(tree.descendants())[:MOST_PROCESSES]]
    before = {pid: proc_stat.read(pid) for pid in pids}
    seen: dict[Thread, list[Sample]] = {}
    for _ in range(ROUNDS):
        for process in list(tree.processes.values()):
            _sample(process, seen)
        wait(_PAUSE)
        if clock.now() - start > SECOND:
            break
    ticks = (clock.now() - start) / SECOND * os.sysconf("SC_CLK_TCK")
    found = []
    for pid, (name, now) in ((pid, proc_stat.read(pid)) for pid in pids):
        if now and (then := before[pid][1]):
            python = tree.processes.get(pid)
            used = sum(int(now[each]) - int(then[each]) for each in (USER_TICKS, SYSTEM_TICKS))
            found.append(
                {
                    "pid": pid,
                    "parent": int(now[PARENT]),
                    "name": name,
                    "is_stopped": now[STATE] in b"Tt",
                    "busy": round(used / ticks, 2),
                    "status": exits.zombie_status(pid) if now[STATE] == b"Z" else None,
                    "was_forked_with_threads": pid != tree.root and _was_forked_with_threads(now),
                    "threads": list(_threads(python, seen, names)) if python else [],
                    "unread": tree.unread.get(pid, ""),
                }
            )
    return found


def _sample(process: PythonProcess, seen: dict[Thread, list[Sample]]) -> None:
    with contextlib.suppress(TornError, OSError):
        if process.may_have_new_threads():
            process.find_threads()
    for thread in list(process.threads.values()):
        with contextlib.suppress(TornError, OSError):
            if (sample := process.sample(thread)).stack:
                seen.setdefault(thread, []).append(sample)


def _threads(
    process: PythonProcess, seen: dict[Thread, list[Sample]], names: dict[tuple[int, int], str]
) -> Iterable[Record]:
    for thread in (each for each in process.threads.values() if each in seen):
        sample, function = Counter(seen[thread]).most_common(1)[0][0], ""
        with contextlib.suppress(OSError):
            function = thread.task.kernel_function()
        yield {
            "tid": thread.local_tid,
            "name": names.get(thread.ids, ""),
            "frames": sample.stack,
            "state": STACK_STATES[sample.state],
            "holds_gil": sample.holds_gil,
            "kernel_function": function,
            "is_moving": not is_still([each.stack for each in seen[thread]]),
            "running": round(sum(each.state == waits.RUNNING for each in seen[thread]) / len(seen[thread]), 2),
        }
    for state in process.unfollowed.values():  # Of a process with hundreds, the rest are read once.
        with contextlib.suppress(TornError):
            if stack := process.interpreter.stack(state):
                yield {"tid": state.native_id, "frames": stack, "state": "other"}


def _was_forked_with_threads(child: list[bytes]) -> bool:
    """Whether its parent had threads besides ours when it forked. OpenMP's do not survive that."""
    with contextlib.suppress(OSError, IndexError):
        parent = int(child[PARENT])
        threads = (proc_stat.read(f"{parent}/task/{tid}")[1] for tid in os.listdir(f"/proc/{parent}/task")[:64])
        older = sum(int(each[START_TICKS]) <= int(child[START_TICKS]) for each in threads if each)
        return bool(int(child[FLAGS]) & _FORKED_WITHOUT_EXEC) and older > 2
    return False
