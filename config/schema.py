"""Typed settings. A field's annotation says how it is read from YAML and written back."""

from typing import Annotated, Literal

from msgspec import Struct, field

from profiler_daemon.config.values import (
    Address,
    Count,
    Duration,
    EventNames,
    Folder,
    Group,
    ListenAddress,
    Multiple,
    Name,
    Number,
    Size,
    SocketPath,
    Value,
    Words,
)
from profiler_daemon.events import DEFAULT_EVENTS
from profiler_daemon.records import DEFAULT_SOCKET
from profiler_daemon.units import GIB, HOUR, MIB, MILLISECOND, MINUTE, SECOND

MIN_INTERVAL = 10 * MILLISECOND
MAX_INTERVAL = HOUR
Strategy = Literal["auto", "inherit", "cpu", "thread"]


class Section(Struct, frozen=True, kw_only=True):
    pass


class CollectorSettings(Section, frozen=True):
    enabled: bool = True
    interval: Annotated[int, Duration(MIN_INTERVAL, MAX_INTERVAL)] = SECOND
    isolate: bool = False


class PerfSettings(CollectorSettings, frozen=True):
    events: Annotated[tuple[str, ...], EventNames()] = DEFAULT_EVENTS
    host_wide: bool = True
    cgroups: Annotated[tuple[str, ...], Words()] = ()
    sample_period: Annotated[int, Duration(MILLISECOND // 10, SECOND)] = MILLISECOND
    strategy: Strategy = "auto"
    descriptors: Annotated[int, Count(16, 1 << 20)] = 4096
    ring_memory: Annotated[int, Size(MIB // 16, 4 * GIB)] = 128 * MIB


class NvidiaSettings(CollectorSettings, frozen=True):
    interval: Annotated[int, Duration(MIN_INTERVAL, MAX_INTERVAL)] = 200 * MILLISECOND
    isolate: bool = True


class TpuSettings(CollectorSettings, frozen=True):
    isolate: bool = True
    ports: Annotated[tuple[str, ...], Words()] = ()


class AiuSettings(CollectorSettings, frozen=True):
    folder: Annotated[str, Folder(longest=1000)] = "/tmp"


class EbpfSettings(CollectorSettings, frozen=True):
    isolate: bool = True


class Collectors(Section, frozen=True):
    perf: PerfSettings = PerfSettings()
    host: CollectorSettings = CollectorSettings()
    process: CollectorSettings = CollectorSettings()
    cgroup: CollectorSettings = CollectorSettings()
    nvidia: NvidiaSettings = NvidiaSettings()
    amd: CollectorSettings = CollectorSettings()
    tpu: TpuSettings = TpuSettings()
    aiu: AiuSettings = AiuSettings()
    rdma: CollectorSettings = CollectorSettings()
    rapl: CollectorSettings = CollectorSettings()
    ebpf: EbpfSettings = EbpfSettings()


class HistorySettings(Section, frozen=True):
    duration: Annotated[int, Duration(0, 7 * 24 * HOUR)] = 10 * MINUTE
    memory: Annotated[int, Size(MIB // 64, 16 * GIB)] = 64 * MIB
    processes: Annotated[int, Count(0, 1024)] = 16


class JournalSettings(Section, frozen=True):
    enabled: bool = True
    duration: Annotated[int, Duration(SECOND, 3650 * 24 * HOUR)] = 30 * 24 * HOUR
    disk_per_user: Annotated[int, Size(MIB // 16, 1024 * GIB)] = GIB


class Limits(Section, frozen=True):
    connections_per_user: Annotated[int, Count(1, 1 << 16)] = 512
    subscriptions_per_user: Annotated[int, Count(1, 1 << 16)] = 256
    events_per_user: Annotated[int, Count(1, 1 << 24)] = 65536
    ring_memory_per_user: Annotated[int, Size(MIB, 1024 * GIB)] = 2 * GIB


class KinetoSettings(Section, frozen=True):
    enabled: bool = True
    socket_dir: Annotated[str | None, Folder(longest=99)] = None


class PrometheusSettings(Section, frozen=True):
    listen: Annotated[Address | None, ListenAddress()] = None
    job_labels: bool = True
    perf_cgroups: bool = False
    max_jobs: Annotated[int, Count(1, 1 << 16)] = 128
    max_series: Annotated[int, Count(1, 1 << 20)] = 10_000


class When(Section, frozen=True):
    step_slower_than: Annotated[float | None, Multiple()] = None
    no_step_for: Annotated[int | None, Duration(SECOND, 7 * 24 * HOUR)] = None
    series: Annotated[str | None, Name()] = None
    label: Annotated[str | None, Value()] = None
    above: Annotated[float | None, Number()] = None
    below: Annotated[float | None, Number()] = None
    lasting: Annotated[int | None, Duration(0, 24 * HOUR)] = field(default=None, name="for")

    def __post_init__(self) -> None:
        of_series = [
            each for each in (self.series, self.label, self.above, self.below, self.lasting) if each is not None
        ]
        if self.step_slower_than and self.no_step_for:
            raise ValueError("a rule watches either slow steps or missing ones. Make two rules")
        if (of_steps := self.step_slower_than or self.no_step_for) and of_series:
            raise ValueError("a rule watches either steps or a series. Make two rules")
        if not of_steps and (self.series is None or (self.above is None) == (self.below is None)):
            raise ValueError(
                "write {step_slower_than: 3x}, {no_step_for: 5m}, or {series: NAME} with one of `above` and `below`"
            )


class Save(Section, frozen=True):
    history: Annotated[int, Duration(SECOND, 7 * 24 * HOUR)] = 2 * MINUTE
    steps: Annotated[int, Count(0, 1000)] = 0


class Rule(Section, frozen=True):
    name: Annotated[str, Name()]
    when: When
    save: Save = Save()
    cooldown: Annotated[int, Duration(0, 7 * 24 * HOUR)] = 10 * MINUTE
    quota: Annotated[int, Size(MIB // 64, 1024 * GIB)] = GIB


class Settings(Section, frozen=True):
    socket: Annotated[str, SocketPath()] = DEFAULT_SOCKET
    operators: Annotated[str | None, Group()] = None
    history: HistorySettings = HistorySettings()
    journal: JournalSettings = JournalSettings()
    collectors: Collectors = Collectors()
    kineto: KinetoSettings = KinetoSettings()
    prometheus: PrometheusSettings = PrometheusSettings()
    triggers: Annotated[tuple[Rule, ...], Rule] = ()
    state_dir: Annotated[str | None, Folder(longest=1000)] = None
    limits: Limits = Limits()

    def __post_init__(self) -> None:
        names = [rule.name for rule in self.triggers]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f'two triggers are named "{repeated}". Rename one')
