import codecs

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from profiler_daemon import ProfilerError
from profiler_daemon.config import loader
from profiler_daemon.config.schema import Settings
from support import ROOT, cli

CLEAN = """\
collectors:
  perf:
    events: [cycles, page-faults]
    interval: 2s
    ring_memory: 64MB
  host:
    enabled: false
"""


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "train.yaml"

    def load(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return loader.load(path)

    return load


def test_values_are_typed(load):
    collectors = load(CLEAN).collectors
    assert collectors.perf.events == ("cycles", "page-faults")
    assert (collectors.perf.interval, collectors.perf.ring_memory) == (2 * 10**9, 64 << 20)
    assert (collectors.host.enabled, collectors.cgroup.enabled) == (False, True)


@pytest.mark.parametrize(
    "text",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("2s", "2 s"),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
        CLEAN.replace("2s", '"2000ms"'),
        CLEAN.replace("64MB", "64MiB"),
        CLEAN.replace("[cycles, page-faults]", "cycles,page-faults"),
        CLEAN.replace("[cycles, page-faults]", "\n      - cpu-cycles\n      - faults"),
        CLEAN.replace("false", "No"),
        f"---\n# A comment\n{CLEAN}  cgroup:\n...\n",
    ],
)
def test_ordinary_variations_read_the_same(load, text):
    assert load(text) == load(CLEAN)


@pytest.mark.parametrize("text", ["", "\n", "# nothing\n", "---\n", "{}", codecs.BOM_UTF8])
def test_an_empty_file_is_the_default(load, text):
    assert load(text) == Settings()


def test_anchors_and_merge_keys(load):
    collectors = load("collectors:\n  host: &slow {interval: 5s}\n  cgroup: {<<: *slow, enabled: false}").collectors
    assert (collectors.cgroup.interval, collectors.cgroup.enabled) == (5 * 10**9, False)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("interval", "intervall", ':4: collectors.perf.intervall is not a setting. Did you mean "interval"?'),
        ("2s", "2", ":4: collectors.perf.interval: 2 needs a unit. Write 2s or 2ms"),
        ("2s", "1us", ":4: collectors.perf.interval: 1us is out of range. Choose from 10ms to 1h"),
        ("2s", "[2s]", ":4: collectors.perf.interval: write one value"),
        ("ring_memory: 64MB", "interval: 1s", ":5: collectors.perf.interval is already set on line 4"),
        ("cycles", "cycels", ':3: collectors.perf.events: "cycels" is not an event. Did you mean "cycles"?'),
        ("false", "nope", ':7: collectors.host.enabled: "nope" is neither true nor false'),
        ("  host:\n    enabled: false", "  host: false", ":6: collectors.host takes settings"),
        ("  host:", "host:", ":6: host is not a setting. Did you mean collectors.host? Check its indentation."),
        ("collectors:", "```yaml\ncollectors:", "Remove the Markdown fence."),
        ("    enabled", "\tenabled", "Use spaces, not tabs."),
        ("2s", "!!python/object/apply:os.getpid []", ":4: collectors.perf.interval: write one value"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_fix(load, old, new, message):
    with pytest.raises(ProfilerError, match=r"train\.yaml:\d") as caught:
        load(CLEAN.replace(old, new))
    assert message in str(caught.value)


def test_every_mistake_is_listed_in_order(load):
    with pytest.raises(ProfilerError) as caught:
        load(CLEAN.replace("false", "nope").replace("2s", "2"))
    assert [line.split(":")[1] for line in str(caught.value).splitlines()] == ["4", "7"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 300_000, "at most 256KB"),
        ("[" * 100_000, "nested over 16 deep"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20)), "aliases expanded"),
        ("a: &a [*a]", "aliases expanded"),
        (b"socket: /run/caf\xe9.sock", "Save it as UTF-8"),
    ],
    ids=["size", "depth", "aliases", "cycle", "encoding"],
)
def test_limits(load, text, message):
    with pytest.raises(ProfilerError, match=message):
        load(text)


@given(
    st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 3), st.text(" \n:-[]{}&*!|>'\"%\\<a1?,", max_size=3)))
)
def test_any_edit_gives_settings_or_a_located_error(load, edits):
    text = CLEAN
    for place, cut, new in edits:
        text = text[:place] + new + text[place + cut :]
    try:
        settings = load(text)
    except ProfilerError as error:
        assert "train.yaml:" in str(error)
    else:
        assert load(loader.dump(settings)) == settings


def test_the_shipped_file_holds_every_default(load):
    text = (ROOT / "config/default.yaml").read_text()
    assert yaml.safe_load(text) == yaml.safe_load(loader.dump(Settings()))
    assert load(text) == Settings()


def test_check_and_show(tmp_path, load):
    path = tmp_path / "a.yaml"
    path.write_text(CLEAN)
    assert cli("config", "check", path).stdout == f"{path}: ok\n"
    assert load(cli("config", "show", path).stdout) == load(CLEAN)
    path.write_text("sockett: /tmp/a")
    failed = cli("config", "check", path, check=False)
    assert (failed.returncode, failed.stdout) == (1, "")
    assert failed.stderr == f'{path}:1: sockett is not a setting. Did you mean "socket"?\n'


RULE = """\
triggers:
  - name: slow-step
    when: {step_slower_than: 3x}
    save: {history: 2m, steps: 3}
  - name: low memory
    when: {series: host_memory_available_bytes, below: 2GB, for: 30s}
"""


def test_rules(load):
    slow, low = load(RULE).triggers
    assert (slow.when.step_slower_than, slow.save.steps, slow.cooldown) == (3, 3, 600 * 10**9)
    assert (low.when.below, low.when.lasting) == (2 << 30, 30 * 10**9)
    assert load(loader.dump(load(RULE))) == load(RULE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3x", "0.5x", ':3: triggers.when.step_slower_than: "0.5x" is not a multiple above 1'),
        ("3x", "3x, above: 1", ":3: triggers.when: a rule watches either steps or a series"),
        ("below: 2GB", "below: 1, above: 2", ":6: triggers.when: write {step_slower_than: 3x}, {no_step_for: 5m}, or"),
        ("2GB", "1 + 1", ':6: triggers.when.below: "1 + 1" is not a number'),
        ("name: slow-step\n    ", "", ":2: triggers: each needs `name`"),
        ("low memory", "slow-step", 'two triggers are named "slow-step"'),
        ("for:", "fr:", 'Did you mean "for"?'),
    ],
)
def test_a_mistake_in_a_rule(load, old, new, message):
    with pytest.raises(ProfilerError) as caught:
        load(RULE.replace(old, new))
    assert message in str(caught.value)


@pytest.mark.parametrize("address", ["127.0.0.1:9779", ":9779", "[::1]:9779", "0.0.0.0:1"])
def test_an_address_to_listen_on(load, address):
    settings = load(f'prometheus: {{listen: "{address}"}}')
    assert str(settings.prometheus.listen) == address
    assert load(loader.dump(settings)) == settings


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("9779", 'prometheus.listen: "9779" is not an address and a port. Write "127.0.0.1:9779"'),
        ("http://127.0.0.1:9779", "is not an address and a port"),
        ("'::1:9779'", "is not an address and a port"),
        ("node7:9779", '"node7" is not an IP address'),
        ("'[1.2.3.4]:9779'", '"1.2.3.4" is not an IP address'),
        (":70000", "there is no port 70000"),
        ("[::1]:9779", "Put the address in quotes"),
    ],
)
def test_a_mistake_in_an_address(load, address, message):
    with pytest.raises(ProfilerError, match=r"train\.yaml:2: ") as caught:
        load(f"prometheus:\n  listen: {address}\n")
    assert message in str(caught.value)
