{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "profiler-daemon.metadata" (list . "-dashboard" .Values.dashboard.labels) | nindent 2 }}
data: {{- dict "profiler-daemon.json" (.Files.Get "files/dashboard.json") | toYaml | nindent 2 }}
{{- end }}
