"""Reading a Python's stacks and its GIL from another process. docs/stacks.md says how, and what it needs.

memory, symbols, layouts    a process's memory, the interpreter's symbols in it, and where each version keeps what
code, interpreter           functions and lines; threads, their frames and the GIL
waits, process, tree        what a thread sleeps on; one process's samples; a job's processes
leaves, cpus                where native code spends its time; the CPUs that a process may use
batch, sampler, snapshot    the records; samples at a steady rate; every thread at one time
own_process, messages       what both readers do, and what they say to the job
main                        a capture's reader
watcher, daemon_link        the reader that stays with an attached job, and its connection
"""
