{{/* Every value goes through toYaml or toJson, so that it stays text whatever it holds. */}}

{{- define "profiler-daemon.name" -}}
{{- contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "profiler-daemon.selector" -}}
app.kubernetes.io/name: {{ toJson .Chart.Name }}
app.kubernetes.io/instance: {{ toJson .Release.Name }}
{{- end -}}

{{/* Takes the root and more labels. */}}
{{- define "profiler-daemon.labels" -}}
{{- $root := first . -}}
{{- $own := include "profiler-daemon.selector" $root | fromYaml -}}
{{- $_ := set $own "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ := set $own "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- merge $own (last . | default dict) | toYaml -}}
{{- end -}}

{{/* Takes the root, the name's suffix and more labels. */}}
{{- define "profiler-daemon.metadata" -}}
{{- $root := first . -}}
name: {{ print (include "profiler-daemon.name" $root) (index . 1) | toJson }}
namespace: {{ toJson $root.Release.Namespace }}
labels: {{- include "profiler-daemon.labels" . | nindent 2 }}
{{- end -}}

{{- define "profiler-daemon.config" -}}
{{- $config := deepCopy (.Values.config | default dict) -}}
{{- range $key, $instead := dict "socket" "It is in /run/profiler-daemon, which jobs mount" "state_dir" "It is /var/lib/profiler-daemon on the node" "kineto" "Set stockKineto.enabled" -}}
{{- if hasKey $config $key -}}
{{- fail (printf "config.%s is set by the chart. %s." $key $instead) -}}
{{- end -}}
{{- end -}}
{{- $prometheus := $config.prometheus | default dict -}}
{{- if hasKey $prometheus "listen" -}}
{{- fail "config.prometheus.listen is set by the chart. Set metrics.enabled and metrics.port." -}}
{{- end -}}
{{- if .Values.metrics.enabled -}}
{{- $_ := set $config "prometheus" (set $prometheus "listen" (printf ":%d" (int .Values.metrics.port))) -}}
{{- else if or .Values.metrics.annotations .Values.metrics.podMonitor.enabled -}}
{{- fail "there is nothing to scrape. Set metrics.enabled too." -}}
{{- end -}}
{{- $_ := set $config "state_dir" "/var/lib/profiler-daemon" -}}
{{- $_ := set $config "kineto" (.Values.stockKineto.enabled | ternary (dict "socket_dir" "/run/profiler-daemon/kineto") (dict "enabled" false)) -}}
{{- toYaml $config -}}
{{- end -}}
