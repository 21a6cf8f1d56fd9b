"""A real daemon, and a client of it that uses plain msgpack."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from array import array

import msgpack

from support import COMMAND, PATIENCE, wait_for


def _without_ebpf(config):
    """Each subscription would start a compiler. The text keeps its lines, which error messages name."""
    off = "ebpf: {enabled: false}"
    if "ebpf" in config:
        return config
    if found := re.search(r'\bcollectors"?: *\{', config):
        return f"{config[: found.end()]}{off}, {config[found.end() :]}"
    if found := re.search(r"^collectors: *\n( +).*(\n\1.*)*", config, re.MULTILINE):
        return f"{config[: found.end()]}\n{found[1]}{off}{config[found.end() :]}"
    off = f"collectors: {{{off}}}"
    return config.replace("{", f"{{{off}, ", 1) if config.startswith("{") else f"{config}\n{off}\n"


def _quiet(config):
    """Kineto's abstract socket is the whole machine's, so a test takes it only inside a network namespace."""
    config = _without_ebpf(config)
    if "kineto:" in config:
        return config
    off = "kineto: {enabled: false}"
    return config.replace("{", f"{{{off}, ", 1) if config.startswith("{") else f"{config}\n{off}\n"


class Daemon:
    def __init__(self, folder, config="", wrap=list, name="daemon"):
        self.socket = str(folder / f"{name}.sock")
        self.config = folder / f"{name}.yaml"
        self._state = {"STATE_DIRECTORY": str(folder / "state")}
        self.config.write_text(_quiet(config))
        self._log = folder / f"{name}.log"
        self._command = wrap([*COMMAND, "serve", "--config", str(self.config), "--socket", self.socket])
        self.start()

    def start(self):
        with open(self._log, "a") as log:
            self.process = subprocess.Popen(self._command, stderr=log, env=os.environ | self._state)
        wait_for(lambda: self.process.poll() is not None or self._answers())
        assert self.process.poll() is None, self.log

    def _answers(self):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self.socket) == 0 and probe.recv(1)

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        return self._log.read_text()

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def status(self):
        return Client(self.socket).status()

    def history(self, **options):
        return Client(self.socket).ask("history", **options)

    def await_history(self, name):
        """The first sample of that series. A daemon answers before it has taken any."""
        return wait_for(lambda: rows(self.history(), name))[0]

    def reload(self, config):
        self.config.write_text(_quiet(config))
        before = self.log.count("reloaded")
        self.process.send_signal(signal.SIGHUP)
        wait_for(lambda: self.log.count("reloaded") > before)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        self.process.send_signal(signal.SIGCONT)
        return self.process.wait(PATIENCE)


class Client:
    """`records` holds all that it has read."""

    def __init__(self, path, hello=True):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(path)
        self.records = []
        self._unpacker = msgpack.Unpacker()
        if hello:
            self.send(type="hello", version=1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, **record):
        with contextlib.suppress(ConnectionError):  # It has refused us, and the reason waits to be read.
            self.socket.sendall(msgpack.packb(record))

    def __iter__(self):
        while True:
            for record in self._unpacker:
                self.records.append(record)
                yield record
            try:
                data = self.socket.recv(1 << 20)
            except ConnectionResetError:
                return
            if not data:
                return
            self._unpacker.feed(data)

    def until(self, kind):
        for record in self:
            if record["type"] == kind:
                return record
            assert record["type"] != "error", record
        raise AssertionError(f"the connection closed before a {kind} record")

    def await_sample(self, name, since):
        """Reads on until it has a sample of that series from after that time."""
        deadline = time.monotonic() + PATIENCE
        while not any(at > since for at, _, _ in rows(self.records, name)):
            assert time.monotonic() < deadline, f"no {name} in {PATIENCE} s"
            self.until("samples")

    def subscribe(self, **options):
        self.send(type="subscribe", **options)
        self.until("subscribed")
        return self

    def stop(self):
        self.send(type="stop")
        self.until("end")
        return self.records

    def ask(self, kind, **options):
        """All that it answers to one request."""
        with self:
            self.send(type=kind, **options)
            return list(self)

    def status(self):
        return self.ask("status")[-1]

    def refusal(self):
        (error,) = of_type(list(self), "error")
        return error["code"], error["message"]

    def save(self, path):
        path.write_bytes(b"".join(map(msgpack.packb, self.records)))
        return path


def client_of(uid, path, gid=0):
    """For root's use only."""
    os.setegid(gid)
    os.seteuid(uid)
    try:
        return Client(path)
    finally:
        os.seteuid(0)
        os.setegid(0)


def load(path):
    with open(path, "rb") as file:
        return list(msgpack.Unpacker(file))


def of_type(records, kind):
    return [record for record in records if record["type"] == kind]


def spans(records, name):
    """A dict for each span of the series with that name."""
    ids = {series["id"] for series in of_type(records, "series") if series["name"] == name}
    found = []
    for batch in of_type(records, "spans"):
        if batch["series"] in ids:
            columns = {key: array("q", batch[key]) for key in ("start", "end")}
            columns |= {key: array("d", each) for key, each in {"value": batch["value"], **batch["details"]}.items()}
            found += [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return found


def rows(records, name, **wanted):
    """(time, key, value) of each sample of the series with that name and those other keys."""
    ids = {
        series["id"]
        for series in of_type(records, "series")
        if series["name"] == name and all(series.get(key) == value for key, value in wanted.items())
    }
    found = []
    for batch in of_type(records, "samples"):
        columns = [
            array(code, batch[key]) if isinstance(batch[key], bytes) else [batch[key]] * batch["rows"]
            for key, code in (("series", "I"), ("time", "q"), ("key", "I"), ("value", batch.get("format", "d")))
        ]
        found += [row[1:] for row in zip(*columns, strict=True) if row[0] in ids]
    return found
