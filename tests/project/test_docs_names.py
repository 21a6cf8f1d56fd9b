"""Each public name of surface.txt stands, whole, in its own place in the manual."""

import functools
import re
from pathlib import Path

import pytest
import yaml

from profiler_daemon.config import loader
from profiler_daemon.config.schema import Settings
from support import ROOT
from support.manual import code_in, prose

SURFACE = Path(__file__).with_name("surface.txt").read_text().splitlines()
IN_EVERY_COMMAND = ("--socket", "--output", "--version")
SERIES_PAGES = {"gpu": ("nvidia", "other-devices"), "block": ("ebpf",)}
SERIES_PAGES |= dict.fromkeys(("tpu", "aiu", "rdma", "rapl"), ("other-devices",))


@functools.cache
def page(name):
    return prose(ROOT / f"docs/{name}.md")


def has(text, name):
    """In inline code, and not as a part of a longer name."""
    return bool(re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-]|\.\w)", "\n".join(code_in(text))))


def rows(text, name):
    """The rows of its tables whose first cell has the name."""
    return "\n".join(line for line in text.splitlines() if line.startswith("|") and has(line.split("|")[1], name))


def has_command(words):
    path = " ".join(word for word in words if re.fullmatch("[a-z]+", word))
    last = "" if path.endswith(words[-1]) else words[-1]
    introduction, *sections = page("commands").split("\n## ")
    if last in IN_EVERY_COMMAND:
        return has(introduction, last)
    own = [each for each in sections if any(f"{code} ".startswith(f"{path} ") for code in code_in(each.split("\n")[0]))]
    return bool(own) and (not last or has("\n".join(own), last))


def has_config_key(words):
    (key,) = words
    if general := re.fullmatch(r"collectors\.(\w+)\.(enabled|interval|isolate)", key):
        return bool(rows(page("config"), general[1]) and rows(page("config"), f"collectors.NAME.{general[2]}"))
    return bool(rows(page("config"), key))


def has_python_name(words):
    name, _, parameters = " ".join(words).removesuffix(")").partition("(")
    name = name.removesuffix(".__init__").rpartition(".")[2]
    found = [code for code in code_in(page("python")) if re.match(rf"(\w+\.)*{name}(\(|$)", code)]
    return any(set(re.findall(r"\w+", parameters)) <= set(re.findall(r"\w+", code)) for code in found)


def has_message(words):
    """A field is in its message's row, in the table of its message's keys, or in a paragraph about its message."""
    tag, text = words[0], page("protocol")
    parts = [part for part in text.split("\n\n") if has(part.split("|")[1] if part.startswith("|") else part, tag)]
    return has("\n".join([rows(text, tag), *parts]), words[-1])


def has_series(words):
    return any(has(page(each), words[0]) for each in SERIES_PAGES.get(words[0].partition("_")[0], ("config",)))


def has_report_name(words):
    if words[0] in ("cause", "part"):
        return any(has(page(each), words[1]) for each in ("report", "gpu"))
    return has(rows(page("report"), words[0]), words[1])


CHECKS = {
    "command": has_command,
    "config": has_config_key,
    "python": has_python_name,
    "request": has_message,
    "record": has_message,
    "series": has_series,
    "metric": lambda words: bool(rows(page("metrics"), words[0])),
    "report": has_report_name,
    "compare": lambda words: has(page("compare"), words[-1]),
    "table": lambda words: has(page("tables"), words[-1]),
}


@pytest.mark.parametrize("kind", sorted({line.split()[0] for line in SURFACE}))
def test_each_name_is_on_its_own_page(kind):
    names = [line.split()[1:] for line in SURFACE if line.split()[0] == kind]
    assert [" ".join(words) for words in names if not CHECKS[kind](words)] == []


@pytest.mark.parametrize(
    "line",
    [
        "command status --html",
        "command fleet report --steps",
        "command run --dur",
        "config history.enabled",
        "config collectors.absent.enabled",
        "python merge(trace, path)",
        "record clock rows",
        "request history job",
        "report runs cause",
        "series host_memory",
    ],
)
def test_a_name_that_is_only_elsewhere_or_part_of_another_does_not_count(line):
    kind, *words = line.split()
    assert not CHECKS[kind](words)


def test_the_defaults_in_the_config_page_are_the_codes(tmp_path):
    """A config that spells out each of them changes nothing."""
    stated = {}
    for line in page("config").splitlines():
        cells = [code_in(cell) for cell in line.split("|")[1:-1]]
        if len(cells) == 4 and cells[0]:  # A collector, and its `enabled`, `interval` and `isolate`.
            keys = [f"collectors.{cells[0][0]}.{key}" for key in ("enabled", "interval", "isolate")]
            stated |= {key: cell[0] for key, cell in zip(keys, cells[1:], strict=True)}
        elif len(cells) == 3 and cells[0] and f"config {cells[0][0]}" in SURFACE and cells[0] != ["state_dir"]:
            stated |= dict(zip(cells[0], [",".join(cells[1])] if len(cells[0]) == 1 else cells[1], strict=False))
    config = {}
    for key, value in stated.items():
        *sections, last = key.split(".")
        if value:
            functools.reduce(lambda inner, name: inner.setdefault(name, {}), sections, config)[last] = yaml.safe_load(
                value
            )
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(config))
    assert loader.load(tmp_path / "a.yaml") == Settings()
    assert config["collectors"].keys() == yaml.safe_load(loader.dump(Settings()))["collectors"].keys()
