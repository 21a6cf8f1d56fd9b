"""What a pod's object in the Kubernetes API says: which container holds the job, and why it cannot be entered."""

import posixpath

from msgspec import Struct, field

from profiler_daemon.fleet.launch import Trouble
from profiler_daemon.records import DEFAULT_SOCKET

_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
IN_JOURNAL = "Its node's journal keeps what it did: an operator can run `profiler-daemon jobs` in the daemon's pod."


class _Part(Struct, rename="camel"):
    pass


class _Metadata(_Part):
    name: str
    namespace: str
    annotations: dict[str, str] = {}


class _Mount(_Part):
    mount_path: str


class _Container(_Part):
    name: str
    volume_mounts: list[_Mount] = []


class _Spec(_Part):
    containers: list[_Container]
    init_containers: list[_Container] = []


class _Why(_Part):
    reason: str = ""
    message: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.reason, self.message[:300].rstrip(". "))))


class _ContainerStatus(_Part):
    name: str
    state: dict[str, _Why] = {}  # Its one key is "waiting", "running" or "terminated".


class _Status(_Why):
    phase: str = "Pending"
    conditions: list[_Why] = []
    container_statuses: list[_ContainerStatus] = []
    init_container_statuses: list[_ContainerStatus] = []


class PodState(_Part):
    metadata: _Metadata
    spec: _Spec
    status: _Status = field(default_factory=_Status)

    @property
    def label(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    def job_container(self) -> str:
        """kubectl's default, unless only others mount the daemon's socket: a sidecar may come first."""
        names = [each.name for each in self.spec.containers]
        with_socket = [each.name for each in self.spec.containers if _mounts_socket(each)] or names
        default = self.metadata.annotations.get(_DEFAULT_CONTAINER, "")
        return default if default in with_socket else with_socket[0]

    def trouble(self, container: str) -> Trouble | None:
        status, names = self.status, [each.name for each in (*self.spec.containers, *self.spec.init_containers)]
        if container not in names:
            return Trouble("no_container", f"it has no such container. Give --container one of {', '.join(names)}.")
        statuses = (*status.container_statuses, *status.init_container_statuses)
        state = next((each.state for each in statuses if each.name == container), {})
        whys = map(str, (status, *state.values(), *status.conditions))
        why = next((f" ({each})" for each in whys if each), "")
        if status.phase in ("Succeeded", "Failed") or "terminated" in state:
            return Trouble("ended", f"its container {container} has ended{why}. {IN_JOURNAL}")
        if "running" in state:
            return None
        see = f"`kubectl describe pod -n {self.metadata.namespace} {self.metadata.name}`"
        return Trouble("pending", f"its container {container} is not running{why}. Wait for it, or see {see}.")


class PodList(_Part):
    items: list[PodState]


def _mounts_socket(container: _Container) -> bool:
    places = (DEFAULT_SOCKET, posixpath.dirname(DEFAULT_SOCKET))
    return any(each.mount_path.rstrip("/").removeprefix("/var") in places for each in container.volume_mounts)
