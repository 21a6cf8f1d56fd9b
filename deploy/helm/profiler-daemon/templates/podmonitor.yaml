{{- if .Values.metrics.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "profiler-daemon.metadata" (list . "" .Values.metrics.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "profiler-daemon.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ toJson .Values.metrics.podMonitor.interval }}
      # A job's series carry the namespace, pod and container of the job.
      honorLabels: true
      relabelings:
        # The rules, the dashboard and `fleet top` know a host by these two.
        - {action: replace, targetLabel: job, replacement: profiler-daemon}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
        # The daemon's own pod would begin new series at each rollout.
        - {action: labeldrop, regex: pod|container}
{{- end }}
