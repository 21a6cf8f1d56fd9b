"""What the job, the daemon and the commands all know of a job: its identity, its steps, and how it is traced."""

import re
from collections.abc import Iterable, Mapping

from profiler_daemon.errors import closest
from profiler_daemon.records import Record, declare

STEP = declare("step", "Step", "step", "span", "process")
STEPS_AROUND = declare("steps_around", "Step outside the capture", "step", "span", "process")
PYTHON_GC = declare("python_gc", "Python GC", "generation", "span", "process")
PYTHON_STACK = declare("python_stack", "Python stack", "", "span", "process")
OWN_THREADS = "profiler-daemon"  # Begins the name of each of our threads in a job.
IN_POD = "in_kubernetes"  # Among a job's settings. With no daemon, nothing else says that it ran in a pod.
STACK_RATE, MOST_STACK_RATE = 100, 1000  # Samples a second.
WATCH_RATE = 10  # The same, for as long as an attached job lives.
STEPPING_THREAD, OTHER_THREAD, CHILD_THREAD = range(3)  # Whose such a sample is.
STEP_DETAILS = (
    "on_cpu_us",
    "runnable_us",
    "throttled_us",
    "process_cpu_us",
    "workers_cpu_us",
    "gc_us",
    "page_faults",
    "major_page_faults",
    "profiled",
    "system_cpu_us",
    "disk_bytes",
    "data_us",
    "loader_cpu_us",
)
XLA_DETAILS = (
    "xla_tracing_us",
    "xla_compile_us",
    "xla_execute_us",
    "xla_transfer_us",
    "xla_recompiles",
    "xla_fallbacks",
)
NO_PRIVATE_USE = (
    "ProfilerActivity=PrivateUse1 is set, but this job has no PrivateUse1 backend. "
    "Import its package first, or unset the variable."
)

# Each component of a heterogeneous Slurm job has an id of its own. These give the first's, which names the whole.
_WHOLE_JOB_IDS = ("SLURM_HET_JOB_ID", "SLURM_JOB_ID_HET_GROUP_0", "SLURM_JOB_ID_PACK_GROUP_0")

OPTIONS = ("record_shapes", "with_stack", "profile_memory", "with_flops", "with_modules")  # torch's names.

# Each of torch's activities, with the activity types that Kineto has for it.
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset", "gpu_user_annotation", "external_correlation")
ACTIVITIES = {
    "cpu": ("cpu_op", "user_annotation", "cpu_instant_event", "python_function"),
    "cuda": (*_ON_DEVICE, "cuda_runtime", "cuda_driver", "cuda_sync", "overhead"),
    "xpu": (*_ON_DEVICE, "xpu_runtime"),
    "privateuse1": (*_ON_DEVICE, "privateuse1_runtime", "privateuse1_driver"),
}


def parse_activities(names: str | Iterable[str]) -> list[str]:
    """torch's activities, or Kineto's types. Kineto throws on a name that it does not know, so refuse those here."""
    known = [*ACTIVITIES, *(name for types in ACTIVITIES.values() for name in types)]
    found = [name.strip().lower() for name in (names.split(",") if isinstance(names, str) else names) if name.strip()]
    for name in found:
        if name not in known:
            guess = closest(name, known)
            hint = f'Did you mean "{guess}"?' if guess else f"Choose from {', '.join(ACTIVITIES)}."
            raise ValueError(f'"{name[:60]}" is not an activity. {hint}')
    return list(dict.fromkeys(found))


def identity(environment: Mapping[str, str]) -> Record:
    """What Slurm and torchrun tell a process of itself."""
    whole = next(filter(environment.get, _WHOLE_JOB_IDS), "SLURM_JOB_ID")
    values = (environment.get(name) for name in (whole, "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"))
    ids = list(dict.fromkeys(value[:200] for value in values if value))

    def number(*names: str) -> int | None:
        texts = (environment.get(name, "") for name in names)
        return next((int(text) for text in texts if text.isascii() and text.isdigit() and len(text) < 10), None)

    return {"job_ids": ids, "rank": number("RANK", "SLURM_PROCID"), "master_port": number("MASTER_PORT")}


def job_id(job_ids: Iterable[str | None]) -> str | None:
    """The one that a report names it by. torchrun gives the id "none" to every job that was given no other."""
    return next((each for each in job_ids if each and each != "none"), None)


def identity_note(pid: int, identity: Record) -> Record:
    """For a recording. `identity` is as `identity` returns it."""
    known = {
        "job_id": job_id(identity["job_ids"]),
        "rank": identity["rank"],
        "master_port": identity.get("master_port"),
    }
    return {"type": "note", "source": "client", "pid": pid} | {
        key: each for key, each in known.items() if each is not None
    }


def stack_rate(order: Record) -> int:
    """An order of a release that knew no stacks has none."""
    rate = order.get("stack_rate")
    return min(max(rate, 0), MOST_STACK_RATE) if isinstance(rate, int) else STACK_RATE


def worker_name(rank: int | None, host: str) -> str:
    """How the names of a process's files begin."""
    prefix = "" if rank is None else f"rank{rank}_"
    return prefix + re.sub(r"[^\w-]", "-", host.partition(".")[0], flags=re.ASCII)[:64]


def wants_private_use(environment: Mapping[str, str]) -> bool:
    return "privateuse1" in environment.get("ProfilerActivity", "").lower().replace(",", " ").split()


def visible_devices(environment: Mapping[str, str]) -> dict[str, list[str]]:
    """By the job's index, where it was given UUIDs. Numbers say nothing: CUDA's order need not be the driver's."""
    names = [name.strip() for name in environment.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    return {str(index): [name] for index, name in enumerate(names)} if all(name[:4] == "GPU-" for name in names) else {}
