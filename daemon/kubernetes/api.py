"""A node's pods from the API server, with the rights of the daemon's service account."""

import os
from pathlib import Path

import msgspec
import urllib3

from profiler_daemon.daemon.kubernetes.listed import Listed
from profiler_daemon.errors import ProfilerError, describe

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT = 3.0
# The outermost owner first: a JobSet's pods also have the label of their own Job.
_JOB_LABELS = (
    "jobset.sigs.k8s.io/jobset-name",
    "training.kubeflow.org/job-name",
    "batch.kubernetes.io/job-name",
    "job-name",
)
_GIVE_RIGHTS = "Let the daemon's service account list pods, as the chart does with rbac.create."


class _Metadata(msgspec.Struct):
    uid: str
    namespace: str
    name: str
    labels: dict[str, str] = {}


class _Container(msgspec.Struct):
    name: str
    id: str = msgspec.field(default="", name="containerID")


class _Status(msgspec.Struct):
    containers: list[_Container] = msgspec.field(default_factory=list, name="containerStatuses")


class _Pod(msgspec.Struct):
    metadata: _Metadata
    status: _Status = msgspec.field(default_factory=_Status)


class _Pods(msgspec.Struct):
    items: list[_Pod]


def list_pods(node: str) -> dict[str, Listed]:
    """By each pod's uid. Raises ProfilerError with a cause and a remedy."""
    found = {}
    for pod in _ask(node).items:
        about = pod.metadata
        job = next(filter(None, map(about.labels.get, _JOB_LABELS)), None)
        containers = {each.id.rpartition("/")[2]: each.name for each in pod.status.containers if each.id}
        found[about.uid] = Listed(about.namespace, about.name, job, containers)
    return found


def _ask(node: str) -> _Pods:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    try:
        headers = {"Authorization": f"Bearer {(ACCOUNT / 'token').read_text().strip()}"}
    except OSError:
        raise ProfilerError(f"the daemon's pod has no service account token. {_GIVE_RIGHTS}") from None
    fields = {"fieldSelector": f"spec.nodeName={node}", "resourceVersion": "0"}  # From the server's cache.
    try:
        with urllib3.HTTPSConnectionPool(
            host, int(port), _TIMEOUT, retries=False, ca_certs=str(ACCOUNT / "ca.crt")
        ) as pool:
            answer = pool.request("GET", "/api/v1/pods", fields=fields, headers=headers)
        if answer.status == 200:
            return msgspec.json.decode(answer.data, type=_Pods)
    except (urllib3.exceptions.HTTPError, ValueError, msgspec.DecodeError) as error:
        why = describe(error.__cause__ or error)
        raise ProfilerError(
            f"the API server at {host}:{port} did not answer ({why}). Let the daemon's pod reach it."
        ) from None
    advice = _GIVE_RIGHTS if answer.status in (401, 403) else "Try again later."
    raise ProfilerError(f"the API server answered {answer.status} when asked for this node's pods. {advice}")
