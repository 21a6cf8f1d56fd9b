"""The process that compiles waits.c, without kernel headers. Another kernel's would read the wrong fields."""

import contextlib
import ctypes
import importlib.util
import mmap
import os
import re
import socket
import struct
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgpack

from profiler_daemon.collectors.base import Roots, UnavailableError
from profiler_daemon.collectors.ebpf import access, btf, cache, syscalls
from profiler_daemon.errors import describe
from profiler_daemon.units import MIB

MOST_THREADS = 32768
_RING = 2 * MIB
_FIELD = re.compile(r"\b([a-z]+(?:_[a-z]+)?)__([a-z_]+)\b")
# What bcc's own prelude includes, and needs nothing of.
_EMPTY = ("linux/bpf_common", "uapi/linux/bpf", "uapi/linux/if_ether", "uapi/linux/if_packet", "uapi/linux/ptrace")
_MAP_FIELDS = ("map_type", "key_size", "value_size", "max_entries", "map_flags")
_LOAD_MAP = (0x18, 1)  # The opcode that loads 64 bits, and the source register that makes them a map's descriptor.


def main(fd: int, folder: str) -> None:
    """Stores the program and sends it, or else sends why it cannot."""
    reply: bytes | str
    try:
        key = cache.current_key()
        reply = cache.pack(key, build())
        cache.store(folder, key, reply)
    except Exception as error:
        reply = describe(error)
    with contextlib.suppress(ConnectionError), socket.socket(fileno=fd) as connection:
        connection.sendall(msgpack.packb(reply), socket.MSG_NOSIGNAL)
    os._exit(0)


def build() -> cache.Program:
    bcc = _import_bcc()
    bcc.BPF._trace_autoload = lambda self: None  # It would attach each function.
    compiled, lib = _compile(bcc), bcc.libbcc.lib
    module = ctypes.c_void_p(compiled.module)
    lib.bpf_table_name.restype = ctypes.c_char_p
    tables = [lib.bpf_table_name(module, ctypes.c_size_t(index)) for index in range(lib.bpf_num_tables(module))]
    maps = {lib.bpf_table_fd(module, name): name.decode() for name in tables}
    functions = {}
    for index in range(lib.bpf_num_functions(module)):
        name = lib.bpf_function_name(module, index)
        code = compiled.dump_func(name)
        references = [
            (8 * at, maps[value])
            for at, (opcode, registers, value) in enumerate(struct.iter_unpack("=BB2xi", code))
            if (opcode, registers >> 4) == _LOAD_MAP
        ]
        functions[name.decode().removeprefix("raw_tracepoint__")] = (code, references)
    definitions = {name: _definition(fd) for fd, name in maps.items()}
    return {"maps": definitions, "functions": functions, "license": lib.bpf_module_license(module)}


def _definition(fd: int) -> list[int]:
    """Of a map that bcc made, as the kernel has it."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/self/fdinfo/{fd}").read_text().splitlines())
    return [int(fields[name], 0) for name in _MAP_FIELDS]


def _compile(bcc: Any) -> Any:
    """A `bcc.BPF`. Meanwhile bcc changes the working directory."""
    program = Path(__file__).with_name("waits.c").read_text()
    defines = "".join(f"#define {name} {value}\n" for name, value in _macros(program).items())
    with tempfile.TemporaryDirectory(prefix="profiler-daemon-") as folder:
        for name, text in _headers().items():
            path = Path(folder, "include", f"{name}.h")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"#pragma once\n{text}\n")
        os.environ["BCC_KERNEL_SOURCE"] = folder
        return bcc.BPF(text=defines + program)


def _import_bcc() -> Any:
    """By its path: the rest of the system's packages must not shadow the venv's."""
    folder = access.find_bcc()
    spec = folder and importlib.util.spec_from_file_location("bcc", folder / "__init__.py")
    if not spec or not spec.loader:
        raise UnavailableError(f"bcc is not installed. {access.INSTALL}")
    module = sys.modules["bcc"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _macros(program: str) -> dict[str, object]:
    machine = os.uname().machine
    fields = set(_FIELD.findall(program)) - {("struct", "field")}
    layouts = btf.layouts((Roots().sys / access.BTF).read_bytes(), {"pt_regs", *(name for name, _ in fields)})

    def bit(name: str, field: str) -> int:
        if field not in layouts.get(name, {}):
            raise UnavailableError(f"this kernel's struct {name} has no {field}. Upgrade profiler-daemon.")
        return layouts[name][field]

    number, argument = (bit("pt_regs", field) // 8 for field in syscalls.REGISTERS[machine])
    return {
        **{f"{name}__{field}": bit(name, field) // 8 for name, field in sorted(fields)},
        **syscalls.macros(machine),
        "IOWAIT_BIT": bit("task_struct", "in_iowait"),
        "CALL_NUMBER": number,
        "FIRST_ARGUMENT": argument,
        "MOST_THREADS": MOST_THREADS,
        "RING_PAGES": _RING // mmap.PAGESIZE,
    }


def _headers() -> dict[str, str]:
    types = [
        f"typedef {sign} {base} {sign[0]}{bits}, __{sign[0]}{bits};"
        for bits, base in {8: "char", 16: "short", 32: "int", 64: "long long"}.items()
        for sign in ("signed", "unsigned")
    ]
    types += [f"typedef u{bits} __be{bits}, __le{bits};" for bits in (16, 32, 64)]
    types += [
        "typedef u16 __sum16; typedef u32 __wsum; typedef s32 pid_t;",
        "typedef __SIZE_TYPE__ size_t; typedef __UINTPTR_TYPE__ uintptr_t;",
        "typedef _Bool bool; enum { false = 0, true = 1 };",
        "#define NULL ((void *)0)",
        "#define __aligned_u64 u64 __attribute__((aligned(8)))",
        "#define __always_inline __attribute__((always_inline)) inline",
    ]
    return dict.fromkeys(_EMPTY, "") | {
        "linux/types": "\n".join(types),
        "linux/kconfig": "#define CONFIG_BPF_SYSCALL 1",
        # Only bcc's prelude reads this. Whether the program can run is asked of the kernel's BTF.
        "linux/version": "#define KERNEL_VERSION(major, minor, patch) ((major) * 65536 + (minor) * 256 + (patch))\n"
        "#define LINUX_VERSION_CODE KERNEL_VERSION({}, {}, 0)".format(*re.findall(r"\d+", os.uname().release)),
        "linux/log2": "#define roundup_pow_of_two(n) ((n) > 1 ? 2ULL << (63 - __builtin_clzll((n) - 1)) : 1)",
        "asm/page": f"#define PAGE_SIZE {mmap.PAGESIZE}UL",
    }
