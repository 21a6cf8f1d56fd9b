"""From an event's name to the attributes that count it on this machine."""

import functools
from pathlib import Path
from typing import NamedTuple

from profiler_daemon import events
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.base import UnavailableError
from profiler_daemon.collectors.perf import abi
from profiler_daemon.errors import closest
from profiler_daemon.events import Event
from profiler_daemon.records import Kind, Scope, Series, declare

NO_PMU = "this machine exposes no hardware counters (common in VMs)."
_MODE_FLAGS = {"": 0, "u": abi.USER_ONLY, "k": abi.EXCLUDE_USER | abi.EXCLUDE_HV}
# These read their config as an address in the opener's memory or in the job's, which no client may choose.
_PROBES = ("breakpoint", "kprobe", "uprobe")
_CONFIGS = ("config", "config1", "config2")
_ANY_THREAD = 1 << 21  # In the event select register of an Intel core.
_X86_CORES = ("cpu", "cpu_core", "cpu_atom")


class Encoding(NamedTuple):
    """One event on one PMU. On hybrid cores an event has one for each kind of core."""

    name: str
    attr: abi.Attr
    pmu: str  # Only events of one PMU may share a group.
    cpus: frozenset[int] | None = None  # None: all of them.
    per_thread: bool = True  # False if it counts other tasks' work too, as a memory controller's PMU does.
    scale: float = 1.0
    unit: str = "events"
    user_only: bool = False  # Kernel mode was wanted too, but is forbidden.

    @property
    def stamped(self) -> bool:
        """Whether the kernel can record each occurrence."""
        return self.attr.type in (abi.TYPE_SOFTWARE, abi.TYPE_TRACEPOINT)

    def is_software(self, *configs: int) -> bool:
        """By number, since `software/config=1/` is task-clock too."""
        return self.attr.type == abi.TYPE_SOFTWARE and self.attr.config in configs

    @property
    def is_clock(self) -> bool:
        return self.is_software(abi.SW_CPU_CLOCK, abi.SW_TASK_CLOCK)

    @property
    def any_thread(self) -> bool:
        """Whether it also counts whatever runs on the sibling hyperthread."""
        raw = self.attr.type not in (abi.TYPE_HARDWARE, abi.TYPE_HW_CACHE)
        return abi.MACHINE == "x86_64" and self.pmu in _X86_CORES and raw and bool(self.attr.config & _ANY_THREAD)

    def series(self, kind: Kind, scope: Scope, **details: object) -> Series:
        # A stamp is one occurrence, also of a tracepoint whose counter adds up nanoseconds.
        unit = "events" if kind == "delta" and self.attr.type == abi.TYPE_TRACEPOINT else self.unit
        return declare(self.name, self.name, unit, kind, scope, user_only=self.user_only, **details)


@functools.lru_cache(16)  # Followers ask at each poll, and a large host's takes as long as the rest of one.
def parse_cpu_list(text: str) -> frozenset[int]:
    """`0-3,8` as in sysfs."""
    return frozenset(number for part in text.strip().split(",") if part for number in _range(part))


def _range(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def online_cpus(sys: Path) -> frozenset[int]:
    return parse_cpu_list(processes.read(f"{sys}/devices/system/cpu/online").decode())


def pmu_root(sys: Path) -> Path:
    return sys / "bus/event_source/devices"


def core_pmus(sys: Path) -> list[Path]:
    root = pmu_root(sys)
    return [root / "cpu"] if (root / "cpu").exists() else sorted(path.parent for path in root.glob("*/cpus"))


def encode(event: Event, sys: Path) -> list[Encoding]:
    return [
        encoding._replace(
            name=event.name,
            attr=encoding.attr.with_flags(_MODE_FLAGS[event.mode]),
            per_thread=encoding.per_thread and not encoding.any_thread,
        )
        for encoding in _encode(event, sys)
    ]


def _encode(event: Event, sys: Path) -> list[Encoding]:
    base = event.base
    if base in events.SOFTWARE:
        attr = abi.Attr(abi.TYPE_SOFTWARE, events.SOFTWARE.index(base))
        return [Encoding(base, attr, "software", unit="nanoseconds" if base.endswith("clock") else "events")]
    if base in events.HARDWARE:
        return _on_cores(abi.Attr(abi.TYPE_HARDWARE, events.HARDWARE.index(base)), sys)
    if base in events.CACHE:
        return _on_cores(abi.Attr(abi.TYPE_HW_CACHE, events.CACHE[base]), sys)
    if event.family == "raw":
        return _on_cores(abi.Attr(abi.TYPE_RAW, int(base[1:], 16)), sys)
    if event.family == "pmu":
        pmu, terms, _ = base.split("/")
        if pmu in _PROBES:
            raise UnavailableError(f'"{pmu}" sets probes and is not a counter. Use `perf probe` for that.')
        if pmu == "tracepoint":  # By number, one could reach those that are refused by name.
            raise UnavailableError("a tracepoint goes by its name, such as sched:sched_switch.")
        if not (pmu_root(sys) / pmu).is_dir():
            present = ", ".join(sorted(path.name for path in pmu_root(sys).glob("*")))
            raise UnavailableError(f'this machine has no PMU named "{pmu}". It has {present or "none"}.')
        return [_from_terms(pmu_root(sys) / pmu, terms, sys)]
    if aliases := sorted(pmu_root(sys).glob(f"*/events/{base}")):
        return [_from_terms(alias.parent.parent, base, sys) for alias in aliases]
    return [_tracepoint(event, sys) if ":" in base and _is_tracepoint(base) else _vendor(base, sys)]


# These three import late, so that a daemon that is asked for neither kind of name loads neither module.
def _is_tracepoint(name: str) -> bool:
    from profiler_daemon.collectors.perf import tracepoints

    return bool(tracepoints.NAME.fullmatch(name))


def _tracepoint(event: Event, sys: Path) -> Encoding:
    from profiler_daemon.collectors.perf import tracepoints

    if event.mode:
        raise UnavailableError("a tracepoint always fires in the kernel. Leave out the modifier.")
    attr = abi.Attr(abi.TYPE_TRACEPOINT, tracepoints.number(event.base, sys))
    return Encoding("", attr, "tracepoint", unit="nanoseconds" if tracepoints.counts_time(event.base) else "events")


def _vendor(name: str, sys: Path) -> Encoding:
    from profiler_daemon.collectors.perf import libpfm

    cores = core_pmus(sys)
    if not cores:
        raise UnavailableError(NO_PMU)
    attr = libpfm.encode(name)
    if len(cores) > 1 and "::" not in name:  # libpfm4 would pick one kind, and the count would be too low.
        raise UnavailableError(
            "this machine has several kinds of core. Name one, as `profiler-daemon events vendor` does."
        )
    if attr.type in (abi.TYPE_HARDWARE, abi.TYPE_HW_CACHE, abi.TYPE_RAW) and len(cores) == 1:
        return Encoding("", attr, cores[0].name)
    for file in pmu_root(sys).glob("*/type"):
        if int(file.read_text()) == attr.type:
            return _on_pmu(file.parent, attr, sys)
    raise UnavailableError("the kernel has no driver for its PMU. Run `profiler-daemon events` for the full list.")


def _on_cores(attr: abi.Attr, sys: Path) -> list[Encoding]:
    cores = core_pmus(sys)
    if len(cores) <= 1:
        return [Encoding("", attr, cores[0].name if cores else "cpu")]
    encodings = []
    for pmu in cores:
        number = int((pmu / "type").read_text())
        if attr.type == abi.TYPE_RAW:
            placed = attr._replace(type=number)
        else:
            placed = attr._replace(config=attr.config | number << abi.PMU_TYPE_SHIFT)
        encodings.append(Encoding("", placed, pmu.name, parse_cpu_list((pmu / "cpus").read_text())))
    return encodings


def _from_terms(pmu: Path, terms: str, sys: Path) -> Encoding:
    """`terms` is an alias from the PMU's events/, or fields from its format/ such as `event=0x2e,umask=0x41`."""
    configs = dict.fromkeys(_CONFIGS, 0)
    scale, unit = 1.0, "events"
    expanded = []
    for term in filter(None, terms.split(",")):
        alias = pmu / "events" / term
        if not alias.is_file():
            expanded.append(term)
            continue
        expanded += alias.read_text().strip().split(",")
        if (scale_file := alias.with_name(f"{term}.scale")).exists():
            scale = float(scale_file.read_text())
        if (unit_file := alias.with_name(f"{term}.unit")).exists():
            unit = unit_file.read_text().strip().lower()
    for field, value in dict(term.partition("=")[::2] for term in expanded).items():
        _place(configs, pmu, field, value or "1")

    attr = abi.Attr(int((pmu / "type").read_text()), *configs.values())
    return _on_pmu(pmu, attr, sys)._replace(scale=scale, unit=unit)


def _on_pmu(pmu: Path, attr: abi.Attr, sys: Path) -> Encoding:
    cpus = None
    if uncore := (pmu / "cpumask").exists():
        cpus = parse_cpu_list((pmu / "cpumask").read_text())
    elif (pmu / "cpus").exists() and len(core_pmus(sys)) > 1:
        cpus = parse_cpu_list((pmu / "cpus").read_text())
    return Encoding("", attr, pmu.name, cpus, not uncore)


def _place(configs: dict[str, int], pmu: Path, field: str, text: str) -> None:
    """Spread a field's value over the bits that its format file names, as in `config:0-7,32-35`."""
    if field in configs:
        layout = f"{field}:0-63"
    elif (pmu / "format" / field).is_file():
        layout = (pmu / "format" / field).read_text().strip()
    else:
        guess = closest(field, (path.name for path in (*pmu.glob("events/*"), *pmu.glob("format/*"))))
        hint = f'Did you mean "{guess}"?' if guess else "Run `profiler-daemon events` for the full list."
        raise UnavailableError(f'the PMU "{pmu.name}" has no event or field "{field}". {hint}')
    word, _, ranges = layout.partition(":")
    bits = [bit for part in ranges.split(",") for bit in _range(part)]
    try:
        value = int(text, 0)
    except ValueError:
        value = -1
    if word not in configs:
        raise UnavailableError(f'the field "{field}" lies in {word}, which is not supported. Leave it out.')
    if not 0 <= value < 1 << len(bits):
        raise UnavailableError(f'the field "{field}" takes a number of at most {len(bits)} bits, not "{text}".')
    for index, bit in enumerate(bits):
        configs[word] |= (value >> index & 1) << bit
