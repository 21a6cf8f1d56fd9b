apiVersion: v1
kind: ConfigMap
metadata: {{- include "profiler-daemon.metadata" (list . "" dict) | nindent 2 }}
data: {{- dict "config.yaml" (include "profiler-daemon.config" . | printf "%s\n") | toYaml | nindent 2 }}
