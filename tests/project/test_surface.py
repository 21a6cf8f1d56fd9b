"""What programs are written against. Add a line to surface.txt for a new name, and never remove one."""

import argparse
import dataclasses
import inspect
import json
import re
from pathlib import Path

import yaml

import profiler_daemon
from profiler_daemon import cli
from profiler_daemon.causes import CAUSES, PARTS
from profiler_daemon.collectors import aiu, amd, rdma
from profiler_daemon.collectors.devices import Device
from profiler_daemon.collectors.nvidia import fields, gpm
from profiler_daemon.collectors.tpu import collector as tpu
from profiler_daemon.config import loader
from profiler_daemon.config.schema import Settings
from profiler_daemon.daemon import requests
from profiler_daemon.formats.recording import wire
from profiler_daemon.reports import json_view, results
from profiler_daemon.reports.compare import model
from profiler_daemon.reports.reading import make_report
from profiler_daemon.reports.table_columns import COLUMNS
from support import ROOT


def python_names():
    yield from (f"python {name}" for name in profiler_daemon.__all__)
    profile = profiler_daemon.profile
    functions = [profiler_daemon.record, profiler_daemon.merge, profile.__init__, profile.counter_table]
    functions += [profiler_daemon.xprof_trace_handler, profiler_daemon.report, profiler_daemon.compare, profile.report]
    for function in [*functions, type(profiler_daemon.record()).save]:
        parameters = [name for name in inspect.signature(function).parameters if name != "self"]
        yield f"python {function.__qualname__}({', '.join(parameters)})"


def result_names():
    sample = ROOT / "tests/project/formats/tables-v1"
    comparison = profiler_daemon.compare(sample, sample)
    for result in (profiler_daemon.report(sample), comparison):
        names = (name for name in dir(result) if not name.startswith("_") and name != "json_pieces")
        yield from (f"python {type(result).__name__}.{name}" for name in names)
    for kind in (results.Finding, results.Where, model.Difference, model.Setting):
        yield from (f"python {kind.__name__}.{field.name}" for field in dataclasses.fields(kind))
    top = comparison.to_dict()
    yield from (f"compare {name}" for name in (*top, *top["before"]))


def command_lines(parser, words="command"):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield f"{words} {name}"
                yield from command_lines(subparser, f"{words} {name}")
        elif action.dest != "help":
            yield from (f"{words} {flag}" for flag in action.option_strings or [action.metavar])


def config_keys(section, prefix="config "):
    for name, value in section.items():
        yield from config_keys(value, f"{prefix}{name}.") if isinstance(value, dict) else [prefix + name]


def messages():
    for word, kinds in (("request", requests.TYPES.values()), ("record", wire.Message.__subclasses__())):
        for kind in kinds:
            if (tag := kind.__struct_config__.tag).islower():
                yield from (f"{word} {tag} {field}".strip() for field in ("", *kind.__struct_fields__))


def series_names():
    for path in (ROOT / "collectors").rglob("*.py"):
        for prefix, name in re.findall(r'(declare|_host)\(\s*"(\w+)"', path.read_text()):
            yield f"series {'host_' * (prefix == '_host')}{name}"
    yield from (f"series {name}" for name in device_series())


def device_series():
    """Their collectors build the names from tables, and from the kind of device."""
    tables = {"gpu": amd._GAUGES, "tpu": tpu._METRICS.values(), "aiu": aiu._METRICS, "rdma": rdma._METRICS}
    yield from (f"{kind}_{metric.name}" for kind, table in tables.items() for metric in table)
    yield from (f"gpu_{name}_ratio" for name, _ in gpm._METRICS.values())
    yield from (each.series.name for each in fields.Fields(Device("gpu", 0), None, None)._fields)
    for path in (ROOT / "collectors/amd.py", *(ROOT / "collectors/nvidia").glob("*.py")):
        yield from (f"gpu_{name}" for name in re.findall(r'\bseries\(\s*"(\w+)"', path.read_text()))


def metric_names():
    """Besides those of the series."""
    for path in (ROOT / "daemon/metrics").glob("*.py"):
        for name, kind in re.findall(r'Family\(\s*"(\w+)",\s*"(\w+)"', path.read_text()):
            yield f"metric {name}{'_total' * (kind == 'counter')}"


def report_names():
    report = make_report([ROOT / "tests/project/formats/tables-v1"])
    top = json.loads("".join(json_view.pieces(report)))
    yield from (f"report {key} {name}" for key in ("steps", "findings", "runs") for name in top[key][0])
    yield from (
        f"report cause {name}"
        for name in CAUSES
        if CAUSES[name].has_words or CAUSES[name].is_waiting_for_ranks or not CAUSES[name].is_part
    )
    yield from (f"report part {name}" for name in PARTS)
    yield from (f"table steps {name}" for name in COLUMNS.measures)


def surface():
    settings = yaml.safe_load(loader.dump(Settings()))
    parser = cli.build_parser(list(cli.COMMANDS))
    names = (python_names(), command_lines(parser), config_keys(settings), messages(), series_names())
    return sorted(set().union(*names, metric_names(), report_names(), result_names()))


def test_the_public_surface_is_the_listed_one():
    assert surface() == Path(__file__).with_name("surface.txt").read_text().splitlines()
