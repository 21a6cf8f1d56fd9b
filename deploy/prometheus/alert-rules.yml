# The first two need recording-rules.yml.
groups:
  - name: profiler-daemon-alerts
    rules:
      - alert: ProfilerDaemonStragglingRank
        # Ranks that wait may spin, so CPU time counts only off GPUs, and only where no peer lost that time elsewhere.
        expr: |
          rank_part:profiler_daemon_job_seconds:excess_ratio_rate5m{part=~"runnable|data|gc"} > 0.2
          or ignoring (part) (
            rank_part:profiler_daemon_job_seconds:excess_ratio_rate5m{part="on_cpu"} > 0.2
            and ignoring (part) rank_part:profiler_daemon_job_seconds:excess_ratio_rate5m{part="own"} > 0.2
            unless on (instance) instance:profiler_daemon_gpu_utilization_ratio:avg5m > 0.01
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Rank {{ $labels.rank }}{{ with $labels.job_id }} of job {{ . }}{{ end }}
            on {{ $labels.instance }} exceeds its peers in
            {{ $labels.part }} time by {{ $value | humanizePercentage }} of each step.

      - alert: ProfilerDaemonJobThrottled
        # Throttled time is the whole cgroup's. The rank lost only what it also spent runnable.
        expr: |
          min without (part) (rank_part:profiler_daemon_job_seconds:ratio_rate5m{part=~"throttled|runnable"}) > 0.1
          and ignoring (part) rank_part:profiler_daemon_job_seconds:ratio_rate5m{part="throttled"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.rank }}Rank {{ . }}{{ else }}A process{{ end }}{{ with $labels.job_id }} of job {{ . }}{{ end }}
            on {{ $labels.instance }}{{ with $labels.pid }} (pid {{ . }}){{ end }} loses
            {{ $value | humanizePercentage }} of each step to its CPU quota. Raise the quota, or use fewer threads.

      - alert: ProfilerDaemonNoStep
        # It fires before NCCL's watchdog, at ten minutes. A job whose steps take over a minute is left out.
        expr: |
          changes(profiler_daemon_job_step_seconds_count[5m]) == 0
          and profiler_daemon_job_step_seconds_count offset 5m
          and profiler_daemon_job_step_seconds_sum / profiler_daemon_job_step_seconds_count < 60
          and (
            profiler_daemon_job_step_seconds_count{rank!=""} or profiler_daemon_job_step_seconds_count{pid!=""}
            or profiler_daemon_job_step_seconds_count{job_id!=""}
          )
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.rank }}Rank {{ . }}{{ else }}A process{{ end }}{{ with $labels.job_id }} of job {{ . }}{{ end }}
            on {{ $labels.instance }}{{ with $labels.pid }} (pid {{ . }}){{ end }} has made no step for five minutes.
            Run `profiler-daemon stacks` there.

      - alert: ProfilerDaemonGpuThrottled
        # A healthy GPU at full load sits at its power cap.
        expr: |
          max by (instance, device, reason) (
            avg_over_time(profiler_daemon_gpu_throttled{reason!~"power_cap|sync_boost"}[5m])
          ) > 0.2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            GPU {{ $labels.device }} on {{ $labels.instance }} is throttled ({{ $labels.reason }})
            {{ $value | humanizePercentage }} of the time. Check its cooling and power supply.

      - alert: ProfilerDaemonCollectorFailed
        expr: max by (instance, collector) (avg_over_time(profiler_daemon_collector_success[5m])) < 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The {{ $labels.collector }} collector on {{ $labels.instance }} fails.
            Run `profiler-daemon status` there for the reason.

      - alert: ProfilerDaemonLostSamples
        expr: sum by (instance, source) (increase(profiler_daemon_lost_records_total[10m])) > 0
        labels: {severity: info}
        annotations:
          summary: >-
            {{ $labels.instance }} lost records of {{ $labels.source }} in the last ten
            minutes. Traces of that time have gaps.

      - alert: ProfilerDaemonDown
        expr: up{job="profiler-daemon"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The daemon on {{ $labels.instance }} does not answer. Run `systemctl status profiler-daemon` there.
