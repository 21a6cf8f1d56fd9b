"""What one rank is doing: stepping, working on something else, or stuck, and on what."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from profiler_daemon import exits
from profiler_daemon.hangs.model import Process, Snapshot, Thread
from profiler_daemon.places import Place, is_library, is_saving
from profiler_daemon.units import MINUTE, SECOND, rough_duration

_LEAST_PAUSE, _LONGEST_NEEDED = 2 * SECOND, 2 * MINUTE
# A thread that runs at one line may be in a long call, and a job that has made no step may be loading.
_IN_PYTHON, _IN_NATIVE_CODE, _AT_START = 5 * SECOND, MINUTE, 10 * SECOND
_BUSY = 0.3  # Cores.
_COMPILER = re.compile(
    r"torch/(_dynamo/convert_frame|_inductor/(compile_fx|async_compile|codecache)|utils/cpp_extension)\.py|triton/compiler/"
)
_DISTRIBUTED = re.compile(r"torch/(distributed/(?!elastic|launcher|run\.py)|nn/parallel/)")
_DEVICE = re.compile(r"torch/(cuda|xpu|accelerator)/")
_CHILDREN = re.compile(r"/(multiprocessing/|subprocess\.py|concurrent/futures/process|utils/data/dataloader\.py)")
_LOADER = re.compile(r"torch/utils/data/dataloader\.py")
_SLEEPS = {
    "sleep": ("is sleeping", "Look at what that code waits for."),
    "lock": ("waits for a lock, a queue or a thread", "Look at which thread should release it."),
    "socket": ("waits on a socket", "Give the call a timeout, and look at the other end."),
    "poll": ("waits on a socket or a pipe", "Give the call a timeout, and look at the other end."),
    "disk": ("waits for a file system", "Look at the disk or the mount."),
    "child": ("waits for a child process", "Look at that process."),
    "gil": ("waits for the GIL", "Look at the call that holds it."),
}


@dataclass
class Activity:
    doing: str  # To follow the rank's name, as in "waits on a socket in post (train.py:21)".
    is_stuck: bool = False
    is_stopped: bool = False
    is_in_collective: bool = False  # By its stack.
    evidence: list[str] = field(default_factory=list)
    advice: str = ""
    places: list[Place] = field(default_factory=list)  # That which matters most first.


def activity_of(rank: Snapshot) -> Activity:
    """It has a stepping thread."""
    thread, own = rank.stepping, rank.processes[0]
    assert thread is not None
    at, places = f" in {thread.place}", list(filter(None, [thread.place]))
    if own.is_stopped:
        advice = (
            f"Send it SIGCONT with `{_resume(rank, rank.pid)}`, and look for the signal or debugger that stopped it."
        )
        return Activity(f"is stopped{at}", True, is_stopped=True, advice=advice, places=places)
    if rank.steps and rank.idle < max(_LEAST_PAUSE, 3 * rank.usual):
        return Activity("is making steps")
    if reason := _other_work(rank, thread):
        return Activity(reason + at)
    found = _stuck(rank, thread, at)
    found.places += places
    found.is_stuck = rank.steps is not None and rank.still >= _patience(rank, thread)
    if not found.is_stuck and rank.steps is not None:
        needed = rough_duration(_patience(rank, thread))
        found.doing += f", for {rough_duration(rank.still)} of the {needed} that would make it a hang"
    return found


def _other_work(rank: Snapshot, thread: Thread) -> str:
    if any(_COMPILER.search(each.file) for each in thread.frames):
        return "is compiling"
    if any(map(is_saving, thread.frames)):
        return "is saving a checkpoint"
    if thread.is_moving:
        return "is at work"
    if _awaits_children(thread) and any(map(_is_working, rank.processes[1:])):
        return "waits for a child process that is at work,"
    others = (each for each in rank.processes[0].threads if each is not thread and not each.is_ours)
    if thread.state == "lock" and any(each.is_moving and each.running >= _BUSY for each in others):
        return "waits for a thread that is at work,"
    return ""


def _is_working(child: Process) -> bool:
    return child.busy >= _BUSY or any(each.is_moving and each.own_place for each in child.threads)


def _patience(rank: Snapshot, thread: Thread) -> int:
    least = _LEAST_PAUSE if rank.steps else _AT_START
    is_waiting = (rank.collectives and rank.collectives.pending) or _is_within(thread, _DISTRIBUTED, _DEVICE)
    if thread.state == "running" and not is_waiting and not _holds_gil_in_native_code(rank, thread):
        least = max(least, _IN_PYTHON if thread.holds_gil else _IN_NATIVE_CODE)
    elif thread.state == "lock" and rank.processes[0].busy >= _BUSY and not is_waiting:
        least = _IN_NATIVE_CODE  # Native threads may be working for it.
    return min(max(least, 3 * rank.usual, rank.longest * 3 // 2), _LONGEST_NEEDED)


def _holds_gil_in_native_code(rank: Snapshot, thread: Thread) -> bool:
    return thread.holds_gil and rank.silent > 3 * SECOND // 2


def _is_within(thread: Thread, *patterns: re.Pattern[str]) -> bool:
    """Whether the user's innermost frame has called into such a file."""
    for each in thread.frames:
        if not is_library(each.file):
            return False
        if any(pattern.search(each.file) for pattern in patterns):
            return True
    return False


def _awaits_children(thread: Thread) -> bool:
    return thread.state in ("child", "pipe") or (thread.state != "running" and _is_within(thread, _CHILDREN))


def _stuck(rank: Snapshot, thread: Thread, at: str) -> Activity:
    is_in_backward = any(each.file.endswith("torch/autograd/graph.py") for each in thread.frames[:1])
    if _is_within(thread, _DISTRIBUTED) or (is_in_backward and rank.rank is not None):
        calls = [each.function for each in thread.frames if each.file.endswith("distributed/distributed_c10d.py")]
        call = calls[-1] if calls else "the backward pass's all-reduce" if is_in_backward else "a collective"
        return Activity(f"waits in {call}, called{at}", is_in_collective=True, advice="Look at the other ranks.")
    if "pipe_write" in thread.kernel_function:
        advice = "Have the pipe's other end read it, or send that output to a file."
        return Activity(f"is writing to a full pipe{at}", advice=advice)
    if _awaits_children(thread) and (found := _stuck_child(rank, at)):
        return found
    if _is_within(thread, _LOADER) and thread.state != "running":
        return Activity(f"waits for a DataLoader's batch{at}", advice="Look at what its workers wait for.")
    if thread.state == "pipe":
        return Activity(f"is reading from an empty pipe{at}", advice="Look at whatever should write to it.")
    if thread.state == "running":
        how = ", in one native call that holds the GIL" * _holds_gil_in_native_code(rank, thread)
        return Activity(f"is running at one line{at}{how}", advice="Look for a loop or a call that cannot end.")
    doing, advice = _SLEEPS.get(thread.state, ("is asleep", "Look at what that call waits for."))
    found = Activity(doing + at, advice=advice)
    for other in list(_other_threads(rank, thread))[:3]:
        does = "holds the GIL" if other.holds_gil else _SLEEPS.get(other.state, ("is",))[0]
        found.evidence.append(f"The thread {other.name or other.tid} {does} in {other.place}.")
        found.places += filter(None, [other.place] * (thread.state == "gil"))
    return found


def _other_threads(rank: Snapshot, thread: Thread) -> Iterator[Thread]:
    """Those that it may be waiting for."""
    for each in rank.processes[0].threads:
        is_cause = each.holds_gil if thread.state == "gil" else thread.state == "lock" and each.own_place
        if each is not thread and not each.is_ours and is_cause:
            yield each


def _resume(rank: Snapshot, pid: int | None) -> str:
    """A pod's pids mean nothing outside it."""
    if pod := rank.in_pod:
        container = f" -c {pod.container}" * bool(pod.container)
        return f"kubectl exec -n {pod.namespace} {pod.name}{container} -- kill -CONT {pid}"
    return f"kill -CONT {pid}"


def _stuck_child(rank: Snapshot, at: str) -> Activity | None:
    children, doing = rank.processes[1:], f"waits{at} for a child process"
    if child := next((each for each in children if each.is_stopped), None):
        return Activity(f"{doing}, pid {child.pid}, which is stopped", advice=f"Run `{_resume(rank, child.pid)}`.")
    timeout = "Find out why it died, and give the wait a timeout."
    if child := next((each for each in children if each.status), None):
        return Activity(f"{doing}, pid {child.pid}, which {_ending(child.status or 0)}", advice=timeout)
    # One that is idle waits in a library's loop, with none of the user's code on its stack.
    for child, main in ((each, each.threads[0]) for each in children if each.threads):
        if place := main.own_place:
            found = Activity(f"{doing}, pid {child.pid}, which is stuck in {place}", places=[place])
            found.evidence = [f"The child {_SLEEPS.get(main.state, ('is',))[0]} there."] * (main.state in _SLEEPS)
            found.advice = "Look at what that code waits for."
            if child.was_forked_with_threads and main.state == "lock":
                found.evidence.append("It was forked after threads had started, and their locks do not survive that.")
                found.advice = "Start it with spawn or forkserver, or call torch.set_num_threads(1) in it first."
            return found
    if died := [pid for pid, ago in rank.gone if ago <= rank.idle + 2 * SECOND]:
        return Activity(f"{doing}. Its child with pid {died[-1]} ended when the steps stopped", advice=timeout)
    if child := next((each for each in children if not each.threads and each.status is None), None):
        return Activity(f"{doing}, {child.name} (pid {child.pid}), which is idle", advice="Look at that process.")
    return None


def _ending(wait_status: int) -> str:
    if os.WIFSIGNALED(wait_status):
        return f"was {exits.ended_by_signal(os.WTERMSIG(wait_status))}"
    return exits.exited(os.WEXITSTATUS(wait_status))
