"""Older versions of torch, each in its own environment."""

import pytest

from support import ROOT

ENVIRONMENT = {"PYTHONPATH": str(ROOT / "src")}


def python_with(version):
    folder = ROOT / f".venv-torch{version}"
    if not (folder / ".done").exists():
        pytest.skip(f"needs torch {version}, from `make peers`")
    return str(folder / "bin/python")
