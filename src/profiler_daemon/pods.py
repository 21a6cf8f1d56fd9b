"""What the job, the daemon and the commands all know of Kubernetes: a pod's names, and whether this runs in one."""

import os
import socket
from dataclasses import dataclass

NODE_VARIABLE = "NODE_NAME"


@dataclass(frozen=True)
class Pod:
    namespace: str
    name: str
    container: str = ""  # Empty if it is not known.
    node: str = ""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def with_container(self) -> str:
        return f"{self}, container {self.container}" if self.container else str(self)


def in_pod() -> bool:
    """The kubelet sets this variable in every container."""
    return "KUBERNETES_SERVICE_HOST" in os.environ


def remedy(on_host: str, in_a_pod: str) -> str:
    return in_a_pod if in_pod() else on_host


def host_name() -> str:
    """In a pod, that of its node, if the pod's spec passes it in."""
    return (in_pod() and os.environ.get(NODE_VARIABLE)) or socket.gethostname()
