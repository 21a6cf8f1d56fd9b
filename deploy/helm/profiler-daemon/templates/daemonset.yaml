{{- $annotations := dict "checksum/config" (include "profiler-daemon.config" . | sha256sum) }}
{{- if .Values.metrics.annotations }}
{{- $_ := set $annotations "prometheus.io/scrape" "true" }}
{{- $_ := set $annotations "prometheus.io/port" (int .Values.metrics.port | toString) }}
{{- end }}
{{- $capabilities := concat (list "PERFMON" "BPF") (.Values.stockKineto.enabled | ternary (list "SYS_PTRACE") list) .Values.extraCapabilities }}
{{- $tag := .Values.image.tag | default .Chart.AppVersion }}
{{- $tag = ternary $tag (toJson $tag) (kindIs "string" $tag) }}
{{- $status := append .Values.command "status" }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "profiler-daemon.metadata" (list . "" dict) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "profiler-daemon.selector" . | nindent 6 }}
  updateStrategy:
    # Two daemons cannot share a node's socket, so the old one goes first.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels: {{- include "profiler-daemon.labels" (list . .Values.podLabels) | nindent 8 }}
      annotations: {{- merge $annotations .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      hostPID: true
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      serviceAccountName: {{ include "profiler-daemon.name" . | toJson }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      {{- if and .Values.nvidia.enabled .Values.nvidia.runtimeClassName }}
      runtimeClassName: {{ toJson .Values.nvidia.runtimeClassName }}
      {{- end }}
      {{- range $key, $value := pick .Values "affinity" "imagePullSecrets" "nodeSelector" "priorityClassName" "tolerations" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: daemon
          image: {{ printf "%s:%s" .Values.image.repository $tag | toJson }}
          imagePullPolicy: {{ toJson .Values.image.pullPolicy }}
          command: {{ toJson .Values.command }}
          args: [serve, --config, /etc/profiler-daemon/config.yaml]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- if .Values.nvidia.enabled }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- if .Values.metrics.enabled }}
          ports:
            - {name: metrics, containerPort: {{ int .Values.metrics.port }}}
          {{- end }}
          securityContext:
            # Kubernetes gives added capabilities only to uid 0, which also owns the node's two folders.
            runAsUser: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: {{ uniq $capabilities | toJson }}
          # Each probe starts a Python, so after the start they are rare. The pod is ready once the first has passed.
          startupProbe:
            exec: {command: {{ toJson $status }}}
            periodSeconds: 2
            timeoutSeconds: 20
            failureThreshold: 60
          livenessProbe:
            exec: {command: {{ toJson $status }}}
            periodSeconds: 60
            timeoutSeconds: 20
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: socket, mountPath: /run/profiler-daemon}
            - {name: state, mountPath: /var/lib/profiler-daemon}
            - name: cgroups
              mountPath: /sys/fs/cgroup
              readOnly: true
              {{- if semverCompare ">=1.31.0-0" .Capabilities.KubeVersion.Version }}
              recursiveReadOnly: IfPossible # With cgroup v1, each hierarchy is a mount of its own.
              {{- end }}
            - {name: pod-names, mountPath: /var/log/containers, readOnly: true}
            - {name: config, mountPath: /etc/profiler-daemon, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: socket, hostPath: {path: /run/profiler-daemon, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/profiler-daemon, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        # Links whose names say which pod a container is in. The logs that they point to are not mounted.
        - {name: pod-names, hostPath: {path: /var/log/containers, type: DirectoryOrCreate}}
        - {name: config, configMap: {name: {{ include "profiler-daemon.name" . | toJson }}}}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
