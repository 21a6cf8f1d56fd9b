import pytest

from support.kubernetes import Kubernetes, why_no_cluster


@pytest.fixture(scope="session")
def cluster():
    """One for all modules, since it takes ten seconds to start. Each module removes the pods that it made."""
    if reason := why_no_cluster():
        pytest.skip(reason)
    with Kubernetes() as started:
        yield started
