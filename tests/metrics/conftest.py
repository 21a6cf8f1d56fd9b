import contextlib
import http.client
import time
from array import array

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import PATIENCE, free_port, wait_for
from support.daemons import Client


class Scraped:
    """A daemon with /metrics on loopback."""

    def __init__(self, start_daemon, config, more, **options):
        self.port = free_port()
        self.daemon = start_daemon(self._config(config, more), **options)
        wait_for(lambda: self.daemon.status()["prometheus"]["state"] == "ok")

    def _config(self, config, more):
        return f'prometheus: {{listen: "127.0.0.1:{self.port}", {more}}}\n{config}'

    def reload(self, config="", more=""):
        self.daemon.reload(self._config(config, more))

    def ask(self, method="GET", path="/metrics", host="127.0.0.1", **options):
        with contextlib.closing(http.client.HTTPConnection(host, self.port, timeout=PATIENCE)) as connection:
            connection.request(method, path, **options)
            response = connection.getresponse()
            return response, response.read()

    def text(self):
        response, body = self.ask()
        assert response.status == 200
        return body.decode()

    def scrape(self):
        """Values by name, without the prefix, and then by sorted labels."""
        found = {}
        for family in text_string_to_metric_families(self.text()):
            for sample in family.samples:
                assert sample.name.startswith("profiler_daemon_")
                series = found.setdefault(sample.name.removeprefix("profiler_daemon_"), {})
                labels = tuple(sorted(sample.labels.items()))
                assert labels not in series
                series[labels] = sample.value
        return found

    def value(self, name, **labels):
        return self.scrape().get(name, {}).get(tuple(sorted(labels.items())))

    def attach(self, **identity):
        return Job(self.daemon.socket, **identity)


class Job(Client):
    def __init__(self, path, **identity):
        super().__init__(path)
        self.send(type="attach", **identity)
        self.until("attached")

    def steps(self, *seconds, dropped=0, **details):
        now = time.monotonic_ns()
        self.send(
            type="spans",
            name="step",
            start=array("q", [now - round(each * 1e9) for each in seconds]).tobytes(),
            end=array("q", [now] * len(seconds)).tobytes(),
            value=array("d", range(len(seconds))).tobytes(),
            details={name: array("d", column).tobytes() for name, column in details.items()},
            dropped=dropped,
        )


@pytest.fixture
def serve(start_daemon):
    return lambda config="", more="", **options: Scraped(start_daemon, config, more, **options)
