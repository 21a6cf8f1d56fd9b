"""perf_event_open, from the raw interface up.

abi, encoding, access            the system call, what to ask it for, and why it refuses
counters, table                  counting, in groups, with multiplex scaling; and for many threads at once
ring, ring_strategies, sampler   ring buffers: stamped events, switch records, timed samples
streams, tid_filter              their records as columns, and a job's among a whole CPU's
heap                             keeping the memory that batches pass through
deferred_close                   closing a tracepoint's last event, which is slow, on another thread
cpu_counters                     counting on every CPU, through hotplugs
host                             the collector: host-wide per CPU, and per cgroup
follower, counting               one subscription's threads: per op, or counted at an interval
thread_tracker                   which threads those are, as they come and go
"""
