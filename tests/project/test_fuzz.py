import json
import sys

from support import ROOT, run


def test_damaged_input_ends_in_a_result_or_a_clear_error():
    """For a longer search, run the script by hand with more rounds."""
    done = run([sys.executable, ROOT / "tests/support/fuzz.py", 6], env={"OPENBLAS_NUM_THREADS": 1})
    assert done.stderr == ""
    outcomes = json.loads(done.stdout)
    # Damage to values must get past the outer parser and show in the result, or it would test nothing behind that.
    of_values = {name: counts for name, counts in outcomes.items() if not name.endswith("bytes")}
    assert [name for name, counts in of_values.items() if counts.keys() == {"refused"}] == []
    assert sum("changed" in counts for counts in of_values.values()) > len(of_values) * 2 / 3
    assert [name for name in outcomes.keys() - of_values.keys() if "refused" not in outcomes[name]] == []
