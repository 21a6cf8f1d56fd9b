"""Vendors' event names, from libpfm4's tables. The layouts are those of perfmon/pfmlib.h."""

import ctypes
import functools
import struct
import threading
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import NamedTuple

from profiler_daemon.collectors.base import UnavailableError
from profiler_daemon.collectors.perf import abi
from profiler_daemon.errors import closest

LIBRARY = "libpfm.so.4"
ABSENT = "libpfm4, which knows vendors' event names, is not installed."
INSTALL = "Run `sudo apt install libpfm4`."
_SEE_LIST = "Run `profiler-daemon events --all` for the full list."

_OS_NONE, _OS_PERF_EVENT = 0, 1
_EVERY_MODE = 0x1 | 0x8 | 0x10  # Kernel, user and hypervisor.
_CORE, _UNCORE = 1, 2
_UNIT_MASK = 1
_NOT_FOUND, _BAD_MASK, _BAD_ATTRIBUTE = -4, -6, -8
_MOST_PMUS = 2048  # The header's own bound grows with each release.
_ATTR = struct.Struct("=I4xQ24xQ8xQQ")  # perf_event_attr's type, config, flags, config1 and config2.
_lock = threading.Lock()  # The library is not thread-safe, and followers and the perf collector encode.


class _Pmu(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("desc", c_char_p), ("size", c_size_t), ("pmu", c_int), ("type", c_int)),
        *(("nevents", c_int), ("first_event", c_int), ("counters", c_int * 3), ("is_present", ctypes.c_uint, 1)),
    )


class _Event(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("desc", c_char_p), ("equiv", c_char_p), ("size", c_size_t), ("code", c_uint64)),
        *(("pmu", c_int), ("dtype", c_int), ("idx", c_int), ("nattrs", c_int), ("rest", c_int * 2)),
    )


class _Attribute(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("desc", c_char_p), ("equiv", c_char_p), ("size", c_size_t), ("code", c_uint64)),
        *(("type", c_int), ("rest", c_int * 5)),
    )


class _Request(ctypes.Structure):
    _fields_ = (("attr", c_void_p), ("fstr", c_void_p), ("size", c_size_t), ("idx", c_int), ("rest", c_int * 3))


class Model(NamedTuple):
    """A kind of core that this machine has."""

    name: str
    description: str
    first_event: int


@functools.cache  # A failure is not cached, so installing the library needs no restart.
def _load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError:
        raise UnavailableError(f"{ABSENT} {INSTALL}") from None
    library.pfm_strerror.restype = c_char_p
    if code := library.pfm_initialize():
        raise UnavailableError(f"libpfm4 did not start: {_text(library.pfm_strerror(code))}. Use a raw code.")
    return library


def _text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def models() -> list[Model]:
    with _lock:
        return _models()


def _models() -> list[Model]:
    found = filter(None, map(_pmu, range(_MOST_PMUS)))
    cores = [pmu for pmu in found if pmu.is_present and pmu.type == _CORE]
    return [Model(_text(pmu.name), _text(pmu.desc), pmu.first_event) for pmu in cores]


def _pmu(number: int) -> _Pmu | None:
    pmu = _Pmu()
    return None if _load().pfm_get_pmu_info(number, byref(pmu)) else pmu


def _event(index: int) -> _Event:
    event = _Event()
    _load().pfm_get_event_info(index, _OS_NONE, byref(event))
    return event


def _events(model: Model) -> Iterator[_Event]:
    index = model.first_event
    while index != -1:
        yield _event(index)
        index = _load().pfm_get_event_next(index)


def _masks(event: _Event) -> Iterator[_Attribute]:
    for index in range(event.nattrs):
        mask = _Attribute()
        if not _load().pfm_get_event_attr_info(event.idx, index, _OS_NONE, byref(mask)) and mask.type == _UNIT_MASK:
            yield mask


def names(model: Model) -> dict[str, str]:
    """Each event, or each of its unit masks, with the vendor's description."""
    found: dict[str, str] = {}
    with _lock:
        for event in _events(model):
            masks = {f"{_text(event.name)}:{_text(mask.name)}": _text(mask.desc) for mask in _masks(event)}
            found |= masks or {_text(event.name): _text(event.desc)}
    return found


def encode(name: str) -> abi.Attr:
    """Only what says which event it is. A name cannot pin an event, or make it exclusive."""
    attr = ctypes.create_string_buffer(512)
    request = _Request(ctypes.addressof(attr))
    with _lock:
        if code := _load().pfm_get_os_event_encoding(name.encode(), _EVERY_MODE, _OS_PERF_EVENT, byref(request)):
            raise UnavailableError(_explain(name, code))
        pmu = _pmu(_event(request.idx).pmu)
    # Its "perf" PMU names tracepoints too, which would pass by our own refusals.
    if pmu is None or pmu.type not in (_CORE, _UNCORE):
        raise UnavailableError(f"it is libpfm4's name for an event of the kernel's. Use perf's. {_SEE_LIST}")
    kind, config, flags, config1, config2 = _ATTR.unpack_from(attr)
    if flags & (abi.EXCLUDE_USER | abi.EXCLUDE_KERNEL):
        raise UnavailableError("it chooses a mode in libpfm4's way. End the name with :u or :k instead.")
    return abi.Attr(kind, config, config1, config2)


def _explain(name: str, code: int) -> str:
    prefix, separator, rest = name.rpartition("::")
    stem, _, mask = rest.replace(".", ":").partition(":")
    if code == _NOT_FOUND:
        present = _models()
        if prefix and prefix.lower() not in (model.name for model in present):
            known = ", ".join(model.name for model in present) or "none that it knows"
            return f'libpfm4 finds no such event on a PMU "{prefix}" here. This machine\'s cores are: {known}.'
        stems = {_text(event.name).lower(): _text(event.name) for model in present for event in _events(model)}
        guess = closest(stem, stems, cutoff=0.8)
        hint = f'Did you mean "{stems[guess]}{":" * bool(mask)}{mask}"?' if guess else _SEE_LIST
        return f"this machine has no event of that name. {hint}"
    if code in (_BAD_MASK, _BAD_ATTRIBUTE):
        index = _load().pfm_find_event(f"{prefix}{separator}{stem}".encode())
        if index >= 0 and (masks := [_text(each.name) for each in _masks(_event(index))]):
            return f"{stem} takes the unit masks {', '.join(masks[:12])}{', and more' * (len(masks) > 12)}."
    return f"libpfm4 cannot encode it: {_text(_load().pfm_strerror(code))}. {_SEE_LIST}"
