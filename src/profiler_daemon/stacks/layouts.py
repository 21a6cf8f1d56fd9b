"""Where each CPython keeps what a stack is made of, in bytes from the start of each struct.

They are the same on x86-64 and aarch64. A test holds them to the headers of each version.
"""

from typing import NamedTuple

# The same in every version.
TYPE, SIZE = 8, 16  # Of any object; of one with a length, and of a string.
BYTES_DATA, STRING_STATE = 32, 32
THREAD_NEXT, THREAD_INTERPRETER = 8, 16
GIL_HOLDER, GIL_LOCKED, GIL_SIZE = 8, 16, 224


class Layout(NamedTuple):
    version: int  # The minor one.
    main_interpreter: int  # In _PyRuntime.
    threads: int  # In the interpreter.
    gil: int  # Before 3.12 it is in _PyRuntime. From then on, the interpreter has a pointer to it.
    pthread: int  # In a thread's state.
    native_id: int | None
    frame: int  # In 3.11 and 3.12, of a C frame that holds it at `c_frame`.
    c_frame: int | None
    previous: int  # In a frame.
    code: int
    instruction: int  # In 3.10 an index, and later an address.
    owner: int | None  # From 3.12, some frames stand for a call from C.
    file: int  # In a code object.
    name: int
    lines: int
    first_line: int
    flags: int
    instructions: int | None
    ascii_data: int  # In a string.
    compact_data: int


LAYOUTS = {
    each.version: each
    for each in (
        Layout(10, 40, 8, 352, 176, None, 24, None, 24, 32, 96, None, 104, 112, 120, 40, 36, None, 48, 72),
        Layout(11, 48, 16, 360, 152, 160, 56, 8, 48, 32, 56, None, 112, 120, 136, 72, 48, 184, 48, 72),
        Layout(12, 48, 72, 384, 136, 144, 56, 0, 8, 0, 56, 70, 112, 120, 136, 68, 48, 192, 40, 56),
        Layout(13, 640, 7344, 16, 152, 160, 72, None, 8, 0, 56, 70, 112, 120, 136, 68, 48, 200, 40, 56),
        Layout(14, 816, 7344, 16, 152, 160, 72, None, 8, 0, 56, 74, 112, 120, 136, 68, 48, 208, 40, 56),
    )
}
# From 3.13, _PyRuntime begins with a table of offsets. These say where it has `threads` and `gil`, which lie deep
# in a struct that a patch release may change.
OWN_OFFSETS = {13: (72, 112), 14: (72, 120)}
