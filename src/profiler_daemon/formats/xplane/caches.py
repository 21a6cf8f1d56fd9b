"""What XProf keeps beside a profile, and would show in place of a newer one."""

import glob
from pathlib import Path

from profiler_daemon.files import StrPath

SUFFIX = ".xplane.pb"


def drop_caches(profile: StrPath) -> list[str]:
    """Returns a warning for each that stays."""
    path, warnings = Path(profile), []
    hosts = (glob.escape(path.name.removesuffix(SUFFIX)), "ALL_HOSTS")
    patterns = [f"{host}.{ending}" for host in hosts for ending in ("*SSTABLE", "op_stats*.pb")]
    for pattern in (*patterns, ".cached_tools.json") if path.name.endswith(SUFFIX) else ():
        for cache in path.parent.glob(pattern):
            try:
                cache.unlink(missing_ok=True)
            except OSError as error:
                warnings.append(f"cannot remove {cache}: {error.strerror}. Until it is gone, XProf shows the old data.")
    return warnings
