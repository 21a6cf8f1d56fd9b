"""usage: python -m benchmarks.scorecard.xla_job RUN FOLDER

A run on real torch_xla, on the CPU. RUN is JSON. Start it in a network namespace of its own.
"""

import json
import sys
from pathlib import Path

import torch_xla

from benchmarks.scorecard.faults import XlaRecompile
from benchmarks.scorecard.job import Job
from benchmarks.scorecard.plan import Run

run = Run.from_json(json.loads(sys.argv[1]))
faults = [XlaRecompile(plant, run) for plant in run.plants]
Job(run, faults, torch_xla.device(), lambda: torch_xla.sync(wait=True)).record(Path(sys.argv[2]))
