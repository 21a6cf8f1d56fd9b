"""Reading a merged trace."""

import gzip
import json
from pathlib import Path


def _refuse(constant):
    raise AssertionError(f"{constant} is not strict JSON")


class Trace:
    def __init__(self, path):
        data = Path(path).read_bytes()
        self.top = json.loads(gzip.decompress(data) if str(path).endswith(".gz") else data, parse_constant=_refuse)
        self.events = self.top["traceEvents"]
        self.summary = self.top.get("profilerDaemon")

    def slices(self, name):
        found = [event for event in self.events if event.get("ph") == "X" and event["name"].startswith(name)]
        return sorted(found, key=lambda event: event["ts"])

    def values(self, name, key):
        """None where the key is absent."""
        return [event["args"].get(key) for event in self.slices(name) if not event["name"].endswith(")")]

    def tracks(self):
        return {event["name"] for event in self.events if event.get("ph") == "C"}
