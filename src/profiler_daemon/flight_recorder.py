"""What a dump of PyTorch's Flight Recorder says of one rank's collectives. It runs in the job too."""

import io
import json
import pickle
import re
from typing import Any, NoReturn

from profiler_daemon.records import Record

_PEERS = re.compile(r"(\d+) ?(?:->|<-) ?(\d+)")
_MOST_PENDING = 200


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names the class {module[:60]}.{name[:60]}, and only plain data is read")


def load(data: bytes) -> Any:
    """Raises anything."""
    return _PlainData(io.BytesIO(data)).load()


def summarize(dump: dict[str, Any]) -> Record:
    """As `hangs.model.Collectives`. Raises anything if it is no dump."""
    groups = {
        str(name): {"title": each["desc"], "ranks": json.loads(each["ranks"]), "reached": 0}
        for name, each in dump["pg_config"].items()
        if name
    }
    pending = []
    for entry in dump.get("entries", ()):
        name, title = entry["process_group"]
        group = groups.setdefault(name, {"title": title, "ranks": [], "reached": 0})
        number, operation = entry["collective_seq_id"], entry["profiling_name"].rpartition(":")[2]
        peers = _PEERS.search(operation)
        if not (peers or entry.get("is_p2p")):
            group["reached"] = max(group["reached"], number)
        elif not peers:  # A batch of them, whose members have entries of their own.
            continue
        if not entry.get("retired") and entry["state"] != "completed":
            peer = int(peers[2]) if peers else None
            pending.append({"group": name, "operation": operation.split()[0], "number": number, "peer": peer})
            pending[-1]["sizes"] = str(entry.get("input_sizes"))[:100]
    return {"groups": groups, "pending": pending[:_MOST_PENDING]}
