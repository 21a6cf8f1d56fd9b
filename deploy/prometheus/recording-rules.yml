# `pid` tells apart the jobs of a host that have no id, or the same one. Other jobs lack that label.
groups:
  - name: profiler-daemon-ranks
    rules:
      - record: rank:profiler_daemon_job_step_seconds:rate5m
        # A rate outlives its series by five minutes, so ranks that have ended are left out.
        expr: |
          sum by (instance, job_id, rank, pid) (
            rate(profiler_daemon_job_step_seconds_sum[5m]) > 0 and profiler_daemon_job_step_seconds_sum
          )
      - record: rank:profiler_daemon_job_step_seconds:mean5m
        expr: |
          rank:profiler_daemon_job_step_seconds:rate5m
          / sum by (instance, job_id, rank, pid) (rate(profiler_daemon_job_step_seconds_count[5m]))

      # Each part's share of a rank's steps. Parts overlap: runnable holds throttled, and on_cpu holds gc.
      - record: rank_part:profiler_daemon_job_seconds:ratio_rate5m
        labels: {part: on_cpu}
        expr: |
          sum by (instance, job_id, rank, pid) (rate(profiler_daemon_job_on_cpu_seconds_total[5m]))
          / rank:profiler_daemon_job_step_seconds:rate5m
      - record: rank_part:profiler_daemon_job_seconds:ratio_rate5m
        labels: {part: runnable}
        expr: |
          sum by (instance, job_id, rank, pid) (rate(profiler_daemon_job_runnable_seconds_total[5m]))
          / rank:profiler_daemon_job_step_seconds:rate5m
      - record: rank_part:profiler_daemon_job_seconds:ratio_rate5m
        labels: {part: throttled}
        expr: |
          sum by (instance, job_id, rank, pid) (rate(profiler_daemon_job_throttled_seconds_total[5m]))
          / rank:profiler_daemon_job_step_seconds:rate5m
      - record: rank_part:profiler_daemon_job_seconds:ratio_rate5m
        labels: {part: data}
        expr: |
          sum by (instance, job_id, rank, pid) (rate(profiler_daemon_job_data_seconds_total[5m]))
          / rank:profiler_daemon_job_step_seconds:rate5m
      - record: rank_part:profiler_daemon_job_seconds:ratio_rate5m
        labels: {part: gc}
        expr: |
          sum by (instance, job_id, rank, pid) (rate(profiler_daemon_job_gc_seconds_total[5m]))
          / rank:profiler_daemon_job_step_seconds:rate5m
      - record: rank_part:profiler_daemon_job_seconds:ratio_rate5m
        labels: {part: own}
        expr: sum without (part) (rank_part:profiler_daemon_job_seconds:ratio_rate5m{part=~"on_cpu|runnable|data"})

      # The lower of two ranks, or else the median. Where ranks repeat, several jobs share an id and are no peers.
      # A process with no rank has none either.
      - record: job_part:profiler_daemon_job_seconds:usual_ratio_rate5m
        expr: |
          (
            min by (job_id, part) (rank_part:profiler_daemon_job_seconds:ratio_rate5m{rank!=""})
            and count by (job_id, part) (rank_part:profiler_daemon_job_seconds:ratio_rate5m{rank!=""}) == 2
            or quantile by (job_id, part) (0.5, rank_part:profiler_daemon_job_seconds:ratio_rate5m{rank!=""})
          )
          unless on (job_id) count by (job_id, rank) (rank:profiler_daemon_job_step_seconds:rate5m{rank!=""}) > 1
      - record: rank_part:profiler_daemon_job_seconds:excess_ratio_rate5m
        expr: |
          rank_part:profiler_daemon_job_seconds:ratio_rate5m{rank!=""}
          - on (job_id, part) group_left job_part:profiler_daemon_job_seconds:usual_ratio_rate5m

  - name: profiler-daemon-hosts
    rules:
      - record: instance:profiler_daemon_host_cpu_busy:ratio_rate5m
        expr: |
          1 - sum by (instance) (rate(profiler_daemon_host_cpu_seconds_total{mode=~"idle|iowait"}[5m]))
          / sum by (instance) (rate(profiler_daemon_host_cpu_seconds_total[5m]))
      - record: instance:profiler_daemon_gpu_utilization_ratio:avg5m
        expr: avg by (instance) (avg_over_time(profiler_daemon_gpu_utilization_ratio[5m]))
