"""Reading a Python's stacks and its GIL from another process. docs/stacks.md says how, and what it needs.

memory, symbols, layouts    a process's memory, the interpreter's symbols in it, and where each version keeps what
code, interpreter           functions and lines; threads, their frames and the GIL
waits, process              what a thread sleeps on; one process's samples
leaves                      where native code spends its time
batch, sampler, main        the records; a process tree at a steady rate; a capture's reader
snapshot, daemon_link, watcher  every thread at one time; the reader that stays with an attached job
"""
