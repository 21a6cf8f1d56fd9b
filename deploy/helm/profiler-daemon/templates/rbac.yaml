apiVersion: v1
kind: ServiceAccount
metadata: {{- include "profiler-daemon.metadata" (list . "" dict) | nindent 2 }}
{{- if .Values.rbac.create }}
{{- $account := include "profiler-daemon.name" . }}
{{- $role := printf "%s:%s" .Release.Namespace $account }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ toJson $role }}
  labels: {{- include "profiler-daemon.labels" (list . dict) | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ toJson $role }}
  labels: {{- include "profiler-daemon.labels" (list . dict) | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ toJson $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ toJson $account }}, namespace: {{ toJson .Release.Namespace }}}
{{- end }}
