"""A compiled job does the same with us as without us."""

import pytest

from support import needs_perf
from support.differential import GRAPHS, assert_the_same

pytestmark = [needs_perf, pytest.mark.system]


@pytest.mark.parametrize("case", GRAPHS)
def test_the_same_weights_output_graphs_and_status(daemon, tmp_path, case):
    assert_the_same(daemon, tmp_path, case, None)
