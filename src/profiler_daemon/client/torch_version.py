"""Which versions of torch we support."""

import re
import sys

_OLDEST = (2, 4)


def why_unsupported() -> str:
    """Of the torch that the job has imported. Empty if it is supported."""
    version = str(getattr(sys.modules["torch"], "__version__", "of an unknown version"))
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= _OLDEST:
        return ""
    return (
        f"torch {version} is not supported, so the job runs without us. Use torch {_OLDEST[0]}.{_OLDEST[1]} or later."
    )
