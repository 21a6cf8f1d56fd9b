"""A run's device in a few figures. `--json` prints these fields and tables store them, so each keeps its name."""

import msgspec


class Kernel(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    calls: int
    total_us: float
    op: str | None = None  # The one that launched most of its time.
    collective: bool = False


class Copies(msgspec.Struct, omit_defaults=True, gc=False):
    """Of one kind, as the trace names it. Fills count as copies."""

    name: str
    calls: int
    total_us: float
    bytes: int | None = None
    bytes_per_second: int | None = None


class DeviceSummary(msgspec.Struct):
    """Shares are of the steps' time. Kernels and copies are those that the steps launched, the costliest first."""

    busy_share: float
    exposed_communication_share: float
    communication_share: float
    idle_shares: dict[str, float]  # By part.
    kernels: list[Kernel]
    copies: list[Copies]
