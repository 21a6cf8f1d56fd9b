"""What the device collectors share: finding a device, and the labels by which the rest of the product knows it."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from profiler_daemon.records import Kind, Scope, Series, declare


def find_on_pci(sys: Path, vendor: str, models: tuple[str, ...]) -> list[str]:
    """The addresses of the devices with those ids, in order."""
    found = []
    for folder in sys.glob("bus/pci/devices/*"):
        with contextlib.suppress(OSError):
            if (folder / "vendor").read_text().strip() == vendor and (folder / "device").read_text().strip() in models:
                found.append(folder.name)
    return sorted(found)


class Device(NamedTuple):
    kind: str  # "gpu", "tpu" or "aiu".
    index: int  # type: ignore[assignment]  # As its vendor's tools number it, which a job may not.
    uuid: str = ""
    pci: str = ""  # As sysfs writes it: 0000:3b:00.0.

    def series(
        self, name: str, title: str, unit: str, kind: Kind = "gauge", *, scope: Scope = "device", **details: Any
    ) -> Series:
        """`window` is the series', and any other detail a label. Add its values with `index`, or a pid, as the key."""
        window = details.pop("window", 0)
        identity = {"accelerator": self.kind, "device": str(self.index), "uuid": self.uuid, "pci": self.pci}
        labels = tuple((label, value) for label, value in (identity | details).items() if value)
        return declare(f"{self.kind}_{name}", title, unit, kind, scope, labels=labels, window=window)
