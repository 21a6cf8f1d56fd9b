"""Record the scorecard's runs once, and judge the report on them as often as it changes."""

import argparse
import os
import re
import sys
from pathlib import Path

from benchmarks.scorecard.plan import card

os.environ |= {"KINETO_LOG_LEVEL": "6", "TORCH_CPP_LOG_LEVEL": "ERROR"}
parser = argparse.ArgumentParser(prog="python -m benchmarks.scorecard", description=__doc__)
parser.add_argument("action", choices=["record", "judge", "record-pairs", "judge-pairs"])
parser.add_argument("folder", type=Path)
parser.add_argument("--seed", type=int, default=0, help="of the runs to record")
parser.add_argument("--only", default="", metavar="WORD", help="runs whose name has this word or regular expression")
arguments = parser.parse_args()

try:
    if arguments.action == "record":
        from benchmarks.scorecard.record import record

        runs = [run for run in card(arguments.seed) if re.search(arguments.only, run.name)]
        if not runs:
            sys.exit(f"no run's name has {arguments.only}. Try a cause, a model, `hiding`, `straggler` or `healthy`.")
        sys.exit(not record(runs, arguments.folder))
    from benchmarks.scorecard import pairs
    from benchmarks.scorecard.judge import judge

    if arguments.action == "record-pairs":
        pairs.record(
            [each for each in pairs.card(arguments.seed) if re.search(arguments.only, each.name)], arguments.folder
        )
        sys.exit()
    rows = list(
        judge(arguments.folder, arguments.only) if arguments.action == "judge" else pairs.judge(arguments.folder)
    )
    print(*rows, sep="\n")
    sys.exit(not all(row.holds for row in rows))
except KeyboardInterrupt:
    sys.exit(130)
