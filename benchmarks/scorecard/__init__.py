"""How often `report` names a planted fault, and its size. The truth is what each job measured of itself."""

import tempfile
from pathlib import Path


def run():
    # The XLA job imports this package from an environment that holds less.
    from benchmarks.scorecard import pairs
    from benchmarks.scorecard.judge import judge
    from benchmarks.scorecard.plan import card
    from benchmarks.scorecard.record import record

    with tempfile.TemporaryDirectory() as folder:
        record(card(seed=11), Path(folder))
        yield from judge(Path(folder))
        pairs.record(pairs.card(seed=0), Path(folder))
        yield from pairs.judge(Path(folder))
