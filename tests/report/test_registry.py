"""A cause is one file and one line."""

import ast
import json
import re
import shutil
from pathlib import Path

import duckdb

import profiler_daemon
from profiler_daemon.analysis.phases import PHASES
from profiler_daemon.causes import CAUSES
from support import ROOT, cli
from support.scenes import RANGE, Play

PACKAGE = Path(profiler_daemon.__file__).parent


def test_the_documented_cause_reaches_the_text_the_json_the_tables_and_the_page(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "src/profiler_daemon", ignore=shutil.ignore_patterns("__pycache__"))
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/causes.md").read_text(), re.DOTALL)
    (copy / "causes/tokenizing.py").write_text(code)
    registry = copy / "causes/__init__.py"
    registry.write_text(registry.read_text().replace("_REGISTRY = (\n", '_REGISTRY = (\n    "tokenizing",\n'))
    play = Play()
    for number in play.steps(20):
        play.op("tokenize", 1000 + 40_000 * (number in (7, 8, 9)), cat=RANGE)
        play.op("aten::mm", 20_000)
    play.report(tmp_path)

    def run(*words):
        return cli(*words, env={"PYTHONPATH": copy.parent}, cwd=tmp_path).stdout

    assert "+40 ms  Tokenizing in the training loop. Tokenize once" in run("report", play.merged.path)
    run("export", play.merged.path, "--format", "parquet", "-o", "tables")
    assert duckdb.sql(f"SELECT round(max(tokenizing_us)) FROM '{tmp_path}/tables/*.steps.parquet'").fetchall() == [
        (41_001,)
    ]
    for source in (play.merged.path, "tables"):
        (finding,) = json.loads(run("report", source, "--json", "--html", "page.html"))["findings"]
        assert (finding["cause"], finding["steps"]) == ("tokenizing", [7, 8, 9])
    page = json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', (tmp_path / "page.html").read_text(), re.DOTALL)[1])
    assert (page["colours"]["tokenizing"], page["findings"][0]["cause"]) == ("#0b7285", "tokenizing")
    assert ["tokenizing", "Tokenizing"] in page["parts"]
    assert max(page["runs"][0]["steps"]["parts"]["tokenizing"]) > 40_000


def test_no_other_file_of_the_analysis_names_a_cause():
    """The job and the collectors have series of the same names as some causes, and `unexplained` is also a word.

    Two causes have the names of phases.
    """
    names = set(CAUSES) - {"unexplained", *PHASES}
    for folder in ("analysis", "formats", "readers", "merged", "reports", "cli"):
        for path in (PACKAGE / folder).rglob("*.py"):
            texts = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
            assert not texts & names, path
    for path in (PACKAGE / "reports/page").glob("*.[jch]*"):
        assert not set(re.findall(r"\w+", path.read_text())) & names, path
