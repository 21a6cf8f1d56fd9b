"""Runs a command of ours, in which one function waits for as long as the file FOLDER/shut exists.

usage: gated.py FOLDER MODULE NAME COMMAND...
"""

import functools
import importlib
import runpy
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    folder, module, name = sys.argv[1:4]
    *path, last = name.split(".")
    owner = functools.reduce(getattr, path, importlib.import_module(f"profiler_daemon.{module}"))
    real = getattr(owner, last)

    def gated(*arguments, **options):
        while Path(folder, "shut").exists():
            Path(folder, "waiting").touch()
            time.sleep(0.01)
        return real(*arguments, **options)

    setattr(owner, last, gated)
    del sys.argv[1:4]
    runpy.run_module("profiler_daemon", run_name="__main__")
