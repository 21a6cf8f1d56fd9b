"""Where a Python that the job starts for us finds our package, and those that it needs."""

import os
import sys
from pathlib import Path


def import_paths() -> list[str]:
    """For the end of its own path. The job's folder is left out, so that none of its files can shadow ours."""
    return [str(Path(__file__).parents[2]), *(entry for entry in sys.path[1:] if os.path.isabs(entry))]
