import socket

import psutil

from profiler_daemon.collectors.host import HostCollector
from support.jobs import fresh_pages, spin, touch


def test_planted_work_shows_in_the_hosts_counters(read):
    before, _ = read(HostCollector)
    touch(fresh_pages(5000))
    spin(0.2)
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        sock.sendto(bytes(50_000), sock.getsockname())
    after, _ = read(HostCollector)
    change = {name: after[name] - value for name, value in before.items()}
    assert change["host_page_faults"] >= 5000
    assert sum(change[f"host_cpu_seconds {mode}"] for mode in ("user", "nice", "system")) >= 0.15
    assert change["host_network_sent_bytes lo"] >= 50_000


def test_totals_agree_with_psutil(read):
    def theirs():
        figures = {f"host_cpu_seconds {mode}": getattr(psutil.cpu_times(), mode) for mode in ("user", "system", "irq")}
        for name, io in psutil.disk_io_counters(perdisk=True).items():
            figures[f"host_disk_read_bytes {name}"] = io.read_bytes
            figures[f"host_disk_written_bytes {name}"] = io.write_bytes
            figures[f"host_disk_busy_seconds {name}"] = io.busy_time / 1000
        for name, io in psutil.net_io_counters(pernic=True).items():
            figures[f"host_network_received_bytes {name}"] = io.bytes_recv
            figures[f"host_network_sent_bytes {name}"] = io.bytes_sent
        return figures

    before, (ours, _), after = theirs(), read(HostCollector), theirs()
    shared = ours.keys() & before.keys()
    assert len(shared) >= 5
    for name in shared:
        assert before[name] - 1e-6 <= ours[name] <= after[name] + 1e-6, name
    assert ours["host_memory_total_bytes"] == psutil.virtual_memory().total


def test_what_the_kernel_lacks_is_absent_with_a_reason(read, tree):
    values, unavailable = read(HostCollector, roots=tree({"proc/vmstat": "nr_free_pages 1\npgfault 77\n"}))
    assert values["host_page_faults"] == 77
    assert not [name for name in values if "pressure" in name or "frequency" in name]
    assert "psi=1" in unavailable["pressure"]
    assert "cpufreq" in unavailable["frequency"]


def test_pressure_is_the_time_that_some_task_stalled(read, tree):
    text = "some avg10=0.00 avg60=0.00 avg300=0.00 total=2500000\nfull avg10=0.00 avg60=0.00 avg300=0.00 total=9\n"
    values, _ = read(HostCollector, roots=tree({f"proc/pressure/{name}": text for name in ("cpu", "memory", "io")}))
    assert values["host_pressure_seconds io"] == 2.5


def test_the_frequency_is_the_mean_of_the_cpus_that_give_one(read, tree):
    texts = ["2000000\n", "3000000\n", "<unknown>\n"]
    files = {f"sys/devices/system/cpu/cpufreq/policy{cpu}/scaling_cur_freq": text for cpu, text in enumerate(texts)}
    assert read(HostCollector, roots=tree(files))[0]["host_cpu_frequency_hertz"] == 2.5e9
