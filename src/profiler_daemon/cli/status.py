import argparse
import json
from collections.abc import Iterator

from profiler_daemon.cli import common
from profiler_daemon.cli.page import Page
from profiler_daemon.client.connection import fetch_status, service_path
from profiler_daemon.pods import Pod
from profiler_daemon.records import Record
from profiler_daemon.units import KIB, format_duration, format_size, rough_duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the same as one JSON object")
    common.add_socket(parser)


def run(arguments: argparse.Namespace) -> None:
    path = service_path(arguments.socket)
    status = fetch_status(path)
    del status["type"]
    if arguments.json:
        print(json.dumps(status, indent=2))
        return
    page = Page()
    for head, text in _lines(status, path):
        page.paragraph(text, (head, "red" if " failed " in head else "" if head.startswith(" ") else "bold"))
    page.show()


def _lines(status: Record, path: str) -> Iterator[tuple[str, str]]:
    """Each is a head, and text that wraps beside it."""
    yield "Daemon   ", f"{status['software']} at {path}, pid {status['pid']}, up {rough_duration(status['uptime_ns'])}"
    if host := status.get("host"):  # An older daemon names none.
        yield "Host     ", host
    for lack in status.get("setup", ()):
        yield "Set-up   ", f"no {lack['name']}. {lack['detail']} {lack['remedy']}"
    yield "Clients  ", str(status["clients"])
    yield "History  ", _history(status["history"])
    if lost := status.get("lost_steps"):
        yield "Lost     ", f"{lost:,} step{'s' * (lost > 1)} of attached jobs, ended ones included"
    yield "Kineto   ", ": ".join(filter(None, status["kineto"].values()))
    if metrics := status.get("prometheus"):  # An older daemon has none.
        serving = f"ok: /metrics on {metrics['listen']}" if metrics["state"] == "ok" else metrics["state"]
        yield "Metrics  ", ": ".join(filter(None, (serving, metrics["reason"])))
        for part, reason in metrics["unavailable"].items():
            yield " " * 9, f"no {part}: {reason}"
    for rule in status["triggers"]:
        unseen = "" if rule["has_data"] else ". Nothing that it watches has been seen yet"
        unseen += f'. Did you mean "{rule["did_you_mean"]}"?' if "did_you_mean" in rule else ""
        yield "Trigger  ", f"{rule['name']}: fired {rule['fired']}×{unseen}"
    for line in (status["config_error"] or "").splitlines():
        yield "Config   ", f"not reloaded: {line}"
    yield "", ""
    yield "Collectors", ""
    for name, collector in status["collectors"].items():
        failures = f"failed {count} times so far" if (count := collector.get("failures")) else ""
        yield f"  {name:<9}{collector['state']:<13}", collector["reason"] or failures
        by_reason: dict[str, list[str]] = {}
        for part, reason in collector.get("unavailable", {}).items():
            by_reason.setdefault(reason, []).append(part)
        for reason, parts in by_reason.items():
            yield " " * 11, f"no {', '.join(parts)}: {reason}"
    for title, key in (("Jobs", "jobs"), ("Other busy processes", "busy")):
        shown = [each for each in status[key] if key == "jobs" or each["pid"] not in _pids(status["jobs"])]
        if shown or key == "jobs":
            yield "", ""
            yield title + ("" if shown else ": none"), ""
        for each in shown:
            inner = f" (pid {each['inner_pid']} in its container)" if "inner_pid" in each else ""
            inner += f", pod {Pod(**each['pod']).with_container}" if "pod" in each else ""
            yield f"  {each['pid']:<9}{common.user_name(each['uid']):<13}", each["name"] + inner + _job_details(each)


def _job_details(job: Record) -> str:
    ids = job.get("job_ids", ())[: 1 if "pod" in job else None]  # A pod's others are more names for its first.
    named = {"rank": job.get("rank"), "job": "/".join(ids) or None, "at step": job.get("step")}
    details = [job.get("kind"), *(f"{name} {value}" for name, value in named.items() if value is not None)]
    if lost := job.get("lost_steps"):
        details.append(f"{lost:,} lost and {job['kept_steps']:,} kept")
    return "".join(f", {detail}" for detail in details if detail)


def _pids(processes: list[Record]) -> set[int]:
    return {each["pid"] for each in processes}


def _history(history: Record) -> str:
    if not history["duration_ns"]:
        return "off"
    limits = f"{format_duration(history['duration_ns'])} or {format_size(history['memory_bytes'])}"
    return f"the last {rough_duration(history['span_ns'])}, in {history['bytes'] / KIB:,.0f} KB (at most {limits})"
