# No image is published. Build one from deploy/Containerfile, and push it where your nodes can pull it.
image:
  repository: profiler-daemon
  tag: "" # Empty is the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The daemon's settings, as in docs/config.md. A change restarts the pods.
# The chart sets socket, state_dir, kineto and prometheus.listen itself.
config: {}

metrics:
  enabled: false # Whoever reaches the pod can read /metrics.
  port: 9779
  annotations: false # The prometheus.io/* annotations. The scrape job needs honor_labels.
  podMonitor: # For the Prometheus Operator.
    enabled: false
    interval: 15s
    labels: {}

alerts: # A PrometheusRule with the recording and alert rules.
  enabled: false
  labels: {}

dashboard: # A ConfigMap for Grafana's sidecar.
  enabled: false
  labels: {grafana_dashboard: "1"}

nvidia: # Has NVIDIA's container runtime mount NVML and show every GPU. None is allocated.
  enabled: false
  runtimeClassName: nvidia # Empty where that runtime is the default.

stockKineto: # Serves jobs that were started with KINETO_USE_DAEMON=1, and adds SYS_PTRACE to fetch their traces.
  enabled: false

rbac:
  create: true # Lets the daemon list pods, whose labels name their jobs.

hostNetwork: false # Only for what listens on the node's loopback, such as a TPU runtime's metrics.

resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 2Gi} # A CPU limit would delay samples.

tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
  - {key: amd.com/gpu, operator: Exists}
  - {key: google.com/tpu, operator: Exists}
nodeSelector: {kubernetes.io/os: linux}
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}
podSecurityContext:
  seccompProfile: {type: RuntimeDefault}

command: [profiler-daemon] # The program, for the daemon and its probes.
extraCapabilities: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
