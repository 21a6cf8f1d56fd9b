# profiler-daemon's settings. Every key is optional, and the values here are the defaults.
# After an edit, run `profiler-daemon config check` on this file, then `systemctl reload profiler-daemon`.

socket: /run/profiler-daemon/daemon.sock

operators: null # A group whose members, like root, see every user's processes.

history:
  duration: 10m # 0s turns it off, and the daemon then reads nothing until a client asks.
  memory: 64MB
  processes: 16 # Besides followed jobs, it keeps up to this many of the busiest processes.

journal: # Attached jobs' steps, stacks, memory and ends, under state_dir.
  enabled: true
  duration: 30d
  disk_per_user: 1GB

collectors:
  perf:
    enabled: true
    interval: 1s
    isolate: false # Run it in a process of its own, so that a crash there is contained.
    # `perf list` names: counted on each CPU, and for a job that names none of its own.
    events: [cycles, instructions, page-faults, context-switches]
    host_wide: true # Counting on each CPU holds hardware counters. Turn it off to leave them all to jobs.
    cgroups: [] # Also count for these, such as /system.slice/slurmstepd.scope
    sample_period: 1ms # Of a followed thread's hardware counters.
    strategy: auto # How threads are followed: auto, inherit, cpu or thread.
    descriptors: 4096 # Past this many for one job, auto leaves inherit.
    ring_memory: 128MB # For one job's ring buffers.
  host: {enabled: true, interval: 1s, isolate: false}
  process: {enabled: true, interval: 1s, isolate: false}
  cgroup: {enabled: true, interval: 1s, isolate: false}
  # Each of these finds its devices by itself, and costs next to nothing where there are none.
  nvidia: {enabled: true, interval: 200ms, isolate: true}
  amd: {enabled: true, interval: 1s, isolate: false}
  tpu: {enabled: true, interval: 1s, isolate: true, ports: []} # The runtime's metrics ports, if not 8431.
  aiu: {enabled: true, interval: 1s, isolate: false, folder: /tmp}
  rdma: {enabled: true, interval: 1s, isolate: false}
  rapl: {enabled: true, interval: 1s, isolate: false}
  ebpf: {enabled: true, interval: 1s, isolate: true} # Only `enabled` has an effect.

kineto: # Lets `trace` reach jobs that were started with KINETO_USE_DAEMON=1.
  enabled: true
  socket_dir: null # null is Kineto's abstract socket. A folder also reaches containers.

prometheus:
  listen: null # Such as "127.0.0.1:9779", or ":9779" for every interface. Whoever reaches it can read /metrics.
  job_labels: true # false sums all jobs, with no job_id or rank.
  perf_cgroups: false # Also serve the counts of collectors.perf.cgroups, which otherwise only operators see.
  max_jobs: 128
  max_series: 10000

triggers: []
# triggers:
#   - name: slow-step
#     when: {step_slower_than: 3x} # Or {no_step_for: 5m}. Or {series: NAME, above: N, for: 30s}, or `below`.
#     save: {history: 2m, steps: 3}
#     cooldown: 10m
#     quota: 1GB

state_dir: null # For triggers and the journal. null is /var/lib/profiler-daemon, or for a user ~/.local/state/profiler-daemon.

limits:
  connections_per_user: 512
  subscriptions_per_user: 256
  events_per_user: 65536 # Open perf events.
  ring_memory_per_user: 2GB
