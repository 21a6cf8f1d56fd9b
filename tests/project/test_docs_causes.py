"""docs/findings.md has one full row for each cause that can be a finding."""

import re

from profiler_daemon.causes import CAUSES
from support import ROOT

NEVER_A_FINDING = {"capture_cost"}
ROWS = re.findall(r"(?m)^\| `(\w+)` \|(.*)\|$", (ROOT / "docs/findings.md").read_text())


def test_each_cause_has_one_row_and_each_row_is_a_cause():
    assert sorted(name for name, _ in ROWS) == sorted(CAUSES.keys() - NEVER_A_FINDING)


def test_each_row_gives_the_meaning_the_evidence_the_inputs_and_the_remedy():
    assert [name for name, rest in ROWS if [bool(cell.strip()) for cell in rest.split("|")] != [True] * 4] == []


def test_a_cause_that_is_left_out_has_no_words_for_a_finding():
    assert [name for name in NEVER_A_FINDING if CAUSES[name].has_words] == []
