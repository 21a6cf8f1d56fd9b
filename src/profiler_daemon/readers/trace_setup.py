"""What a trace says of how its job was set up: versions, devices, the profiler's options, and ops' inputs."""

import contextlib
from collections.abc import Mapping
from typing import Any

from profiler_daemon.formats.chrome.args import decoded

_VERSIONS = ("cuda_runtime_version", "cuda_driver_version", "hip_runtime_version", "hip_driver_version")
OPTIONS = ("record_shapes", "with_stack", "profile_memory")
_LONGEST = 120


def settings(top: Mapping[str, Any]) -> dict[str, str]:
    """`top` holds the trace's top-level keys, each as JSON. One that is damaged is left out."""
    found = {key: _decoded(top, key) for key in _VERSIONS} | {key: "1" for key in OPTIONS if _decoded(top, key) == 1}
    with contextlib.suppress(KeyError, TypeError):
        found["device"] = ", ".join(sorted({each["name"] for each in _decoded(top, "deviceProperties")}))
    if isinstance(about := _decoded(top, "distributedInfo"), dict):
        found |= {key: about.get(key) for key in ("backend", "nccl_version")}
    return {key: str(value)[:_LONGEST] for key, value in found.items() if value}


def _decoded(top: Mapping[str, Any], key: str) -> Any:
    return decoded(top.get(key, b"null"))


def inputs(dims: object, types: object) -> str:
    """An op's tensors, as in "float[32, 128], float[128]"."""
    if not isinstance(dims, list):
        return ""
    types = types if isinstance(types, list) and len(types) == len(dims) else [""] * len(dims)
    tensors = (f"{str(kind).removeprefix('c10::')}{each}" for kind, each in zip(types, dims, strict=True) if each)
    return ", ".join(tensors)[:_LONGEST]
