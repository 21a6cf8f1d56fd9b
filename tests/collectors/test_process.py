import os

from profiler_daemon.collectors.process import ProcessCollector
from profiler_daemon.collectors.processes import identify
from support.jobs import IDLE, PAGE, fresh_pages, running, spin, touch


def test_planted_work_shows_in_the_processs_figures(read):
    me = [identify(os.getpid())]
    before, _ = read(ProcessCollector, me)
    memory = fresh_pages(10_000)
    touch(memory)
    spin(0.1)
    after, _ = read(ProcessCollector, me)
    assert 10_000 <= after["process_page_faults"] - before["process_page_faults"] < 11_000
    assert after["process_resident_bytes"] - before["process_resident_bytes"] > 9000 * PAGE
    assert after["process_cpu_seconds"] - before["process_cpu_seconds"] >= 0.08


def test_threads_are_counted(read):
    code = "import threading; threading.Thread(target=threading.Event().wait).start(); print(flush=True); input()"
    with running(code) as job:
        job.stdout.readline()
        assert read(ProcessCollector, [identify(job.pid)])[0]["process_threads"] == 2


def test_a_name_with_brackets_and_spaces_does_not_shift_the_fields(read):
    with running("open('/proc/self/comm', 'w').write('a) R 1 2 (b'); print(flush=True); input()") as job:
        job.stdout.readline()
        values, _ = read(ProcessCollector, [identify(job.pid)])
    assert values["process_threads"] == 1


def test_nothing_is_read_of_a_process_that_has_gone(read):
    with running(IDLE) as job:
        process = identify(job.pid)
        assert read(ProcessCollector, [process])[0]
    assert read(ProcessCollector, [process]) == ({}, {})
