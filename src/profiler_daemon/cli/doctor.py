import argparse
import json

from profiler_daemon import pods
from profiler_daemon.cli import common
from profiler_daemon.cli.page import Page
from profiler_daemon.client.connection import NoDaemonError, fetch_status, service_path
from profiler_daemon.collectors import checks
from profiler_daemon.collectors.base import Roots
from profiler_daemon.collectors.checks import Finding
from profiler_daemon.collectors.perf.access import START_SERVICE
from profiler_daemon.errors import ProfilerError
from profiler_daemon.records import Record

_STYLES = {"ok": "green", "limited": "yellow", "blocked": "bold red", "absent": "dim", "unknown": "yellow"}
_SEE_LOG = pods.remedy("See `journalctl -u profiler-daemon`.", "See `kubectl logs` of the daemon's pod on this node.")
_COVERED = "This does not matter: the service counts for you."

_DEVICES = ("nvidia", "amd", "tpu", "aiu", "rdma", "rapl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    common.add_socket(parser)


def run(arguments: argparse.Namespace) -> None:
    service, status = ask_service(service_path(arguments.socket))
    findings = [*checks.examine(Roots()), *service]
    covered = covered_by(status) & {each.name for each in findings if each.state != "ok"}
    if arguments.json:
        listed = {
            each.name: {"state": each.state, "detail": each.detail, "remedy": each.remedy}
            | {"covered_by_service": each.name in covered}
            for each in findings
        }
        print(json.dumps({"checks": listed}, indent=2))
    else:
        _show(findings, covered)


def _mapping(value: object) -> Record:
    """Whatever listens on the socket wrote it."""
    return value if isinstance(value, dict) else {}


def ask_service(path: str) -> tuple[list[Finding], Record]:
    try:
        status = fetch_status(path)
    except NoDaemonError:
        detail = f"None listens on {path}. A job then starts a private daemon, with the rights above."
        return [Finding("service", "absent", detail, START_SERVICE)], {}
    except ProfilerError as error:
        return [Finding("service", "blocked", str(error), _SEE_LOG)], {}
    findings = [Finding("service", "ok", f"Version {status.get('software')}, pid {status.get('pid')}, on {path}.")]
    for lack in map(_mapping, setup if isinstance(setup := status.get("setup"), list) else ()):
        findings.append(
            Finding(f"service {lack.get('name')}", "blocked", str(lack.get("detail")), str(lack.get("remedy")))
        )
    for name, collector in _mapping(status.get("collectors")).items():
        state, reason, parts = map(_mapping(collector).get, ("state", "reason", "unavailable"))
        label = f"service {name}"
        if state == "failed":
            findings.append(Finding(label, "blocked", f"Failed: {reason}", _SEE_LOG))
        elif state == "unavailable":
            # Most hosts lack most devices, and bcc is optional.
            findings.append(
                Finding(label, "absent" if name in (*_DEVICES, "ebpf") else "limited", f"Unavailable: {reason}")
            )
        elif state == "off":
            findings.append(Finding(label, "absent", "Turned off in its config."))
        elif parts := _mapping(parts):
            alike: dict[str, list[str]] = {}
            for part, why in parts.items():
                alike.setdefault(str(why), []).append(str(part))
            detail = " ".join(f"No {', '.join(names)}: {why.rstrip('.')}." for why, names in alike.items())
            findings.append(Finding(label, "limited", detail))
        elif name in _DEVICES:
            findings.append(Finding(label, "ok", "Collecting."))
    return findings, status


def covered_by(status: Record) -> set[str]:
    """The checks of this process's rights that do not matter, since the service opens the events."""
    perf = _mapping(_mapping(status.get("collectors")).get("perf"))
    if perf.get("state") != "ok" or "host_wide" in _mapping(perf.get("unavailable")):
        return set()
    return {"perf events", "paranoid level", "capabilities", "seccomp", "locked memory", "descriptors"}


def _show(findings: list[Finding], covered: set[str]) -> None:
    page = Page()
    width = min(max(len(each.name) for each in findings), 18) + 2
    margin = (" " * (9 + width), "")
    advised: dict[str, str] = {}
    for finding in findings:
        matters = finding.name not in covered
        state = (f"{finding.state:9}", _STYLES[finding.state] if matters else "dim")
        quiet = finding.state == "absent" or not matters
        page.paragraph(finding.detail, state, (f"{finding.name} ".ljust(width), "bold"), style="dim" if quiet else "")
        if not matters:
            page.paragraph(_COVERED, margin, style="green")
        elif finding.remedy in advised:
            page.paragraph(f'The remedy is under "{advised[finding.remedy]}".', margin, style="dim")
        elif finding.remedy:
            advised[finding.remedy] = finding.name
            page.paragraph(finding.remedy, margin)
    page.line()
    lacks = [each.name for each in findings if each.state in ("limited", "blocked") and each.name not in covered]
    verdict = f"Worth a look: {', '.join(lacks)}." if lacks else "Nothing limits profiling here."
    page.paragraph(verdict, style="bold")
    page.paragraph("`profiler-daemon events` lists what can be counted.")
    page.show()
