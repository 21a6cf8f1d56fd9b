"""No user's jobs cost another user, or the host, the history that is their share."""

import time
from functools import partial
from types import SimpleNamespace

import msgpack
from hypothesis import given
from hypothesis import strategies as st

from profiler_daemon import clock, records
from profiler_daemon.collectors.base import SampleBatch
from profiler_daemon.collectors.processes import Process, Task
from profiler_daemon.config.schema import HistorySettings
from profiler_daemon.daemon.collector_scheduler import Delivery
from profiler_daemon.daemon.history import History
from profiler_daemon.daemon.runner import Reading
from support import OTHER_USER, USER, as_user, cli, needs_root, wait_for
from support.daemons import client_of, of_type, rows, spans
from support.reporter import reporter

HOST, USERS, MEMORY = 0, (1, 2, 3), 120_000
OVERHEAD, PAIR = 400, 500  # At most: what an entry costs besides its filling, and a replay's clock pair.


@given(st.lists(st.tuples(st.sampled_from([HOST, *USERS]), st.integers(0, 5000), st.integers(1, 20)), max_size=30))
def test_whoever_stays_within_a_share_keeps_all_and_the_others_keep_their_newest(bursts):
    history = History()
    history.settings = HistorySettings(memory=MEMORY)
    sent = {who: [] for who in (HOST, *USERS)}
    for who, size, count in bursts:
        for _ in range(count):
            now = clock.now()
            packet = records.packet({"type": "filling", "who": who, "index": len(sent[who]), "data": bytes(size)})
            sent[who].append(size + OVERHEAD)
            if who == HOST:
                history.receive(
                    Delivery("host", Reading(now, 0, "failed", "", SampleBatch(), ()), {}, {}, packet, 1, False)
                )
            else:
                gone = Process((1 << 30) + who, 0, who)
                history.receive_spans(gone, packet, Task("job", "S", 1, (gone.pid,), (gone.pid,)))
            assert history.size <= MEMORY
    root = SimpleNamespace(is_operator=True, may_see=lambda _: True)
    replayed = [msgpack.unpackb(each.data) for each in history.replay(root, None, None)]
    for who, weights in sent.items():
        kept = [record["index"] for record in of_type(replayed, "filling") if record["who"] == who]
        assert kept == list(range(len(weights) - len(kept), len(weights)))
        share = MEMORY // 2 - PAIR if who == HOST else MEMORY // 2 // len(USERS)
        assert len(kept) == len(weights) or sum(weights[-len(kept) - 1 :]) > share


@needs_root
def test_a_flood_of_steps_costs_only_its_own_user(start_daemon, tmp_path):
    daemon = start_daemon("history: {memory: 1MB, processes: 0}\ncollectors: {host: {interval: 1h}}")
    first = daemon.await_history("host_memory_total_bytes")
    with (
        reporter(daemon, partial(as_user, USER)) as quiet,
        reporter(daemon, partial(as_user, OTHER_USER)) as flood,
    ):
        quiet.do("steps(100)")
        flood.do("for _ in range(200): steps(200)")
        wait_for(lambda: sum(job.get("kept_steps", 0) for job in daemon.status()["jobs"]) == 40_100)
        mine, theirs = (client_of(uid, daemon.socket).ask("history") for uid in (USER, OTHER_USER))
        assert [step["value"] for step in spans(mine, "step")] == list(range(100))
        assert rows(mine, "host_memory_total_bytes")[0] == rows(theirs, "host_memory_total_bytes")[0] == first
        assert 4000 < len(spans(theirs, "step")) < 40_000 and spans(theirs, "step")[-1]["value"] == 39_999
        assert of_type(mine, "note")[0]["bound"] == "the daemon started"
        before = time.monotonic_ns()
        cut = client_of(OTHER_USER, daemon.socket).status()["history"]
        assert cut["bound"] == "the user's share of history.memory is full"
        assert before - cut["span_ns"] > first[0] and cut["bytes"] <= 1 << 20
        for job, is_cut in ((quiet, False), (flood, True)):
            done = cli("record", "--last", "1h", "--pid", job.pid, "--socket", daemon.socket, "-o", tmp_path / "run")
            assert ("the user's share" in done.stderr) == is_cut
