apiVersion: v2
name: profiler-daemon
description: Kernel counters on every op of a PyTorch trace, from one daemon on each node
type: application
version: 0.1.0
appVersion: "0.1.0"
