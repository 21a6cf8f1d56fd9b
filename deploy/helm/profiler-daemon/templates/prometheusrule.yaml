{{- if .Values.alerts.enabled }}
{{- $recording := .Files.Get "files/recording-rules.yml" | fromYaml }}
{{- $alerts := .Files.Get "files/alert-rules.yml" | replace "Run `systemctl status profiler-daemon` there." "See `kubectl logs` of its pod." | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "profiler-daemon.metadata" (list . "" .Values.alerts.labels) | nindent 2 }}
spec:
  groups: {{- concat $recording.groups $alerts.groups | toYaml | nindent 4 }}
{{- end }}
