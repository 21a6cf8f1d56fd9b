"""Where a capture may write, when the root file system is read-only, as in a restricted pod."""

import os
import tempfile
from pathlib import Path

from profiler_daemon import pods
from profiler_daemon.errors import ProfilerError
from profiler_daemon.files import check_writable

NO_TEMPORARY_FOLDER = "no temporary folder can be written. " + pods.remedy(
    "Set TMPDIR to one that can.", "Mount an emptyDir volume at /tmp in the pod's spec."
)


def check_output(folder: Path) -> None:
    try:
        check_writable(folder / "trace")
    except ProfilerError as error:
        if pods.in_pod() and isinstance(cause := error.__cause__, OSError):
            raise ProfilerError(
                f"cannot write to {folder}: {cause.strerror}. Give -o a folder on a volume of the pod's spec, "
                "such as an emptyDir. A volume that root owns may need securityContext.fsGroup."
            ) from cause
        raise


def has_temporary_folder() -> bool:
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        return False
    return True


def use_as_temporary(folder: Path) -> None:
    """For this process and its children."""
    folder.mkdir(parents=True)
    os.environ["TMPDIR"] = os.path.abspath(folder)
