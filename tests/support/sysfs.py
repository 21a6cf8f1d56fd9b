"""Stand-in sysfs trees, and readings of the collectors that look at them."""

from profiler_daemon.collectors.base import SampleBatch


def plant(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())


def pci_device(address, vendor, model):
    return {f"bus/pci/devices/{address}/vendor": vendor, f"bus/pci/devices/{address}/device": model}


class Reading:
    """`values` and `series` go by name and label values, leaving out the labels that only identify an accelerator."""

    def __init__(self, collector):
        batch = SampleBatch()
        collector.sample(batch, ())
        self.values, self.series, self.lacks = {}, {}, batch.unavailable
        for rows in batch.rows.values():
            for series, key, value in zip(rows.series, rows.keys, rows.values, strict=True):
                labels = {label: text for label, text in series.labels if label not in ("accelerator", "uuid", "pci")}
                name = " ".join([series.name, *labels.values()])
                assert name not in self.values
                assert key == (int(labels["device"]) if series.scope == "device" else 0)
                self.values[name], self.series[name] = value, series
