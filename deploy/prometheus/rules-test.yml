# promtool test rules rules-test.yml
# There is a sample each minute, so a counter that gains 30 is at half of the time.
rule_files: [recording-rules.yml, alert-rules.yml]
group_eval_order: [profiler-daemon-ranks, profiler-daemon-hosts, profiler-daemon-alerts]

tests:
  - name: Of two ranks, one has a neighbour while the other spins
    interval: 1m
    input_series:
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n0", job_id="7", rank="0"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_on_cpu_seconds_total{instance="n0", job_id="7", rank="0"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_runnable_seconds_total{instance="n0", job_id="7", rank="0"}', values: 0+0x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n1", job_id="7", rank="1"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_on_cpu_seconds_total{instance="n1", job_id="7", rank="1"}', values: 0+45x15}
      - {series: 'profiler_daemon_job_runnable_seconds_total{instance="n1", job_id="7", rank="1"}', values: 0+15x15}
      - {series: 'profiler_daemon_job_step_seconds_count{instance="n0", job_id="7", rank="0"}', values: 0+120x15}
    alert_rule_test:
      - {alertname: ProfilerDaemonStragglingRank, eval_time: 4m}
      - alertname: ProfilerDaemonStragglingRank
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, job_id: "7", rank: "1", part: runnable}
            exp_annotations:
              summary: Rank 1 of job 7 on n1 exceeds its peers in runnable time by 25% of each step.
      - {alertname: ProfilerDaemonJobThrottled, eval_time: 12m}
    promql_expr_test:
      - expr: rank:profiler_daemon_job_step_seconds:mean5m
        eval_time: 12m
        exp_samples:
          - {labels: 'rank:profiler_daemon_job_step_seconds:mean5m{instance="n0", job_id="7", rank="0"}', value: 0.5}

  - name: Of three ranks, one loads data for longer, and another job is no peer
    interval: 1m
    input_series:
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n0", job_id="7", rank="0"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_data_seconds_total{instance="n0", job_id="7", rank="0"}', values: 0+0x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n1", job_id="7", rank="1"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_data_seconds_total{instance="n1", job_id="7", rank="1"}', values: 0+15x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n2", job_id="7", rank="2"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_data_seconds_total{instance="n2", job_id="7", rank="2"}', values: 0+45x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n3", job_id="8", rank="3"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_data_seconds_total{instance="n3", job_id="8", rank="3"}', values: 0+45x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n4", job_id="8", rank="4"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_data_seconds_total{instance="n4", job_id="8", rank="4"}', values: 0+45x15}
    alert_rule_test:
      - {alertname: ProfilerDaemonStragglingRank, eval_time: 4m}
      - alertname: ProfilerDaemonStragglingRank
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n2, job_id: "7", rank: "2", part: data}
            exp_annotations:
              summary: Rank 2 of job 7 on n2 exceeds its peers in data time by 50% of each step.

  - name: One rank computes for longer
    interval: 1m
    input_series:
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n0", job_id="7", rank="0"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_on_cpu_seconds_total{instance="n0", job_id="7", rank="0"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n1", job_id="7", rank="1"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_on_cpu_seconds_total{instance="n1", job_id="7", rank="1"}', values: 0+30x15}
    alert_rule_test:
      - {alertname: ProfilerDaemonStragglingRank, eval_time: 4m}
      - alertname: ProfilerDaemonStragglingRank
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n0, job_id: "7", rank: "0", part: on_cpu}
            exp_annotations:
              summary: Rank 0 of job 7 on n0 exceeds its peers in on_cpu time by 50% of each step.

  - name: Garbage collection takes the CPU time, and is named once
    interval: 1m
    input_series:
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n0", job_id="7", rank="0"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_on_cpu_seconds_total{instance="n0", job_id="7", rank="0"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_gc_seconds_total{instance="n0", job_id="7", rank="0"}', values: 0+30x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n1", job_id="7", rank="1"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_on_cpu_seconds_total{instance="n1", job_id="7", rank="1"}', values: 0+30x15}
      - {series: 'profiler_daemon_job_gc_seconds_total{instance="n1", job_id="7", rank="1"}', values: 0+0x15}
    alert_rule_test:
      - {alertname: ProfilerDaemonStragglingRank, eval_time: 4m}
      - alertname: ProfilerDaemonStragglingRank
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n0, job_id: "7", rank: "0", part: gc}
            exp_annotations:
              summary: Rank 0 of job 7 on n0 exceeds its peers in gc time by 50% of each step.

  - name: No straggler among ranks that spin for a GPU, differ a little, or only share an id
    interval: 1m
    input_series:
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n0", job_id="7", rank="0"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_on_cpu_seconds_total{instance="n0", job_id="7", rank="0"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n1", job_id="7", rank="1"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_on_cpu_seconds_total{instance="n1", job_id="7", rank="1"}', values: 0+30x15}
      - {series: 'profiler_daemon_gpu_utilization_ratio{instance="n0", device="0"}', values: 1+0x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n2", job_id="8", rank="2"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_runnable_seconds_total{instance="n2", job_id="8", rank="2"}', values: 0+1x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n3", job_id="8", rank="3"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_runnable_seconds_total{instance="n3", job_id="8", rank="3"}', values: 0+9x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n4", job_id="none", rank="0"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_data_seconds_total{instance="n4", job_id="none", rank="0"}', values: 0+0x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n5", job_id="none", rank="0"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_data_seconds_total{instance="n5", job_id="none", rank="0"}', values: 0+45x15}
    alert_rule_test:
      - {alertname: ProfilerDaemonStragglingRank, eval_time: 12m}

  - name: A job is throttled, and another only shares a cgroup that is
    interval: 1m
    input_series:
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n0", job_id="7", rank="0"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_runnable_seconds_total{instance="n0", job_id="7", rank="0"}', values: 0+30x15}
      - {series: 'profiler_daemon_job_throttled_seconds_total{instance="n0", job_id="7", rank="0"}', values: 0+120x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n1", job_id="8", rank="1"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_runnable_seconds_total{instance="n1", job_id="8", rank="1"}', values: 0+0x15}
      - {series: 'profiler_daemon_job_throttled_seconds_total{instance="n1", job_id="8", rank="1"}', values: 0+120x15}
    alert_rule_test:
      - alertname: ProfilerDaemonJobThrottled
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n0, job_id: "7", rank: "0"}
            exp_annotations:
              summary: Rank 0 of job 7 on n0 loses 50% of each step to its CPU quota. Raise the quota, or use fewer threads.

  - name: Jobs with no id stay apart, and are no peers of the ranks of another
    interval: 1m
    input_series:
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n0", pid="11"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_step_seconds_count{instance="n0", pid="11"}', values: 0+600x15}
      - {series: 'profiler_daemon_job_runnable_seconds_total{instance="n0", pid="11"}', values: 0+30x15}
      - {series: 'profiler_daemon_job_throttled_seconds_total{instance="n0", pid="11"}', values: 0+30x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n0", pid="12"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_step_seconds_count{instance="n0", pid="12"}', values: 0+6x15}
      - {series: 'profiler_daemon_job_runnable_seconds_total{instance="n0", pid="12"}', values: 0+0x15}
      - {series: 'profiler_daemon_job_throttled_seconds_total{instance="n0", pid="12"}', values: 0+0x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n1", rank="0"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_runnable_seconds_total{instance="n1", rank="0"}', values: 0+0x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n2", rank="1"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_runnable_seconds_total{instance="n2", rank="1"}', values: 0+15x15}
    promql_expr_test:
      - expr: round(1000 * rank:profiler_daemon_job_step_seconds:mean5m)
        eval_time: 12m
        exp_samples:
          - {labels: '{instance="n0", pid="11"}', value: 100}
          - {labels: '{instance="n0", pid="12"}', value: 10000}
    alert_rule_test:
      - alertname: ProfilerDaemonJobThrottled
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n0, pid: "11"}
            exp_annotations:
              summary: A process on n0 (pid 11) loses 50% of each step to its CPU quota. Raise the quota, or use fewer threads.
      - alertname: ProfilerDaemonStragglingRank
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n2, rank: "1", part: runnable}
            exp_annotations:
              summary: Rank 1 on n2 exceeds its peers in runnable time by 25% of each step.

  - name: Two jobs of one host that claim the same rank are not compared as one
    interval: 1m
    input_series:
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n0", rank="0"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_data_seconds_total{instance="n0", rank="0"}', values: 0+0x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n0", rank="0", pid="12"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_data_seconds_total{instance="n0", rank="0", pid="12"}', values: 0+0x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n0", rank="1"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_data_seconds_total{instance="n0", rank="1"}', values: 0+45x15}
    alert_rule_test:
      - {alertname: ProfilerDaemonStragglingRank, eval_time: 12m}

  - name: Each fault of a host, beside a harmless likeness
    interval: 1m
    input_series:
      - {series: 'profiler_daemon_gpu_throttled{instance="n0", device="3", reason="thermal"}', values: 1+0x15}
      - {series: 'profiler_daemon_gpu_throttled{instance="n0", device="4", reason="power_cap"}', values: 1+0x15}
      - {series: 'profiler_daemon_collector_success{instance="n0", collector="nvidia"}', values: 1 1 0+0x13}
      - {series: 'profiler_daemon_collector_success{instance="n1", collector="nvidia"}', values: 1+0x10 0 1 1 1}
      - {series: 'profiler_daemon_lost_records_total{instance="n0", source="perf"}', values: 0+0x5 40+0x20}
      - {series: 'profiler_daemon_lost_records_total{instance="n1", source="perf"}', values: 7+0x26}
      - {series: 'up{job="profiler-daemon", instance="n2"}', values: 1 1 0+0x13}
      - {series: 'up{job="node", instance="n3"}', values: 0+0x15}
    alert_rule_test:
      - alertname: ProfilerDaemonGpuThrottled
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n0, device: "3", reason: thermal}
            exp_annotations:
              summary: GPU 3 on n0 is throttled (thermal) 100% of the time. Check its cooling and power supply.
      - alertname: ProfilerDaemonCollectorFailed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n0, collector: nvidia}
            exp_annotations:
              summary: The nvidia collector on n0 fails. Run `profiler-daemon status` there for the reason.
      - alertname: ProfilerDaemonLostSamples
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: info, instance: n0, source: perf}
            exp_annotations:
              summary: n0 lost records of perf in the last ten minutes. Traces of that time have gaps.
      - {alertname: ProfilerDaemonLostSamples, eval_time: 20m}
      - alertname: ProfilerDaemonDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: profiler-daemon, instance: n2}
            exp_annotations:
              summary: The daemon on n2 does not answer. Run `systemctl status profiler-daemon` there.

  - name: One job stops, beside one that steps, one with long steps, one that has ended, and a host's sum
    interval: 1m
    input_series:
      - {series: 'profiler_daemon_job_step_seconds_count{instance="n0", job_id="7", rank="0"}', values: 0+60x5 300+0x10}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n0", job_id="7", rank="0"}', values: 0+60x5 300+0x10}
      - {series: 'profiler_daemon_job_step_seconds_count{instance="n1", job_id="8"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n1", job_id="8"}', values: 0+60x15}
      - {series: 'profiler_daemon_job_step_seconds_count{instance="n2", pid="11"}', values: 2+0x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n2", pid="11"}', values: 1800+0x15}
      - {series: 'profiler_daemon_job_step_seconds_count{instance="n3", job_id="9"}', values: 0+60x5 stale}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n3", job_id="9"}', values: 0+60x5 stale}
      - {series: 'profiler_daemon_job_step_seconds_count{instance="n4"}', values: 300+0x15}
      - {series: 'profiler_daemon_job_step_seconds_sum{instance="n4"}', values: 300+0x15}
    alert_rule_test:
      - {alertname: ProfilerDaemonNoStep, eval_time: 8m}
      - alertname: ProfilerDaemonNoStep
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n0, job_id: "7", rank: "0"}
            exp_annotations:
              summary: Rank 0 of job 7 on n0 has made no step for five minutes. Run `profiler-daemon stacks` there.
