import pytest

from profiler_daemon.config.values import Multiple


@pytest.mark.parametrize("text", ["1x", "1.0", "0.5x"])
def test_a_multiple_that_every_other_step_would_pass_is_refused(text):
    with pytest.raises(ValueError, match="not a multiple above 1"):
        Multiple().read(text)


def test_one_just_above_is_taken():
    assert Multiple().read("1.01x") == 1.01
