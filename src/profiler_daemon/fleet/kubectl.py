"""Starting the agent in a job's own pods, through `kubectl exec` with the user's context and rights."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from profiler_daemon.errors import ProfilerError
from profiler_daemon.fleet.launch import Launcher, Trouble, agent_command, last_words
from profiler_daemon.fleet.messages import AGENT
from profiler_daemon.fleet.pod_state import IN_JOURNAL, PodList, PodState

T = TypeVar("T")
_POD = re.compile(r"([a-z0-9][a-z0-9-]{0,62}/)?[a-z0-9][a-z0-9.-]{0,252}")
_AT_ONCE = 8


def parse_pod(text: str) -> str:
    text = text.removeprefix("pod/")  # As `kubectl get -o name` prints it.
    if not _POD.fullmatch(text):
        raise ValueError(f"{text[:60]!r} is not a pod's name. Write it as NAMESPACE/NAME, or NAME")
    return text


def parse_selector(text: str) -> str:
    if not text.strip() or not text.isprintable():  # To kubectl, an empty one means every pod.
        raise ValueError(f"{text[:60]!r} is not a label selector. Write it as job-name=train")
    return text


@dataclass
class Kubectl:
    """What is None is left to the user's kubeconfig, or to the pod."""

    context: str | None
    namespace: str | None
    container: str | None
    remote: Sequence[str] | None
    seconds: float

    def __post_init__(self) -> None:
        if not shutil.which("kubectl"):
            raise ProfilerError("pods are reached through kubectl, which is not on the PATH. Install it.")

    def into_pods(self, names: Sequence[str], job: str | None) -> Launcher:
        def look_up(text: str) -> PodState | Trouble:
            namespace, _, name = text.rpartition("/")
            return self._get(namespace or self.namespace, ["--", name], PodState)

        with ThreadPoolExecutor(_AT_ONCE) as pool:
            found = dict(zip(names, pool.map(look_up, names), strict=True))
        pods = {each.label if isinstance(each, PodState) else name: each for name, each in found.items()}
        return self._launcher(pods, job, f"{min(pods)} and others")

    def into_selected(self, selector: str, job: str | None) -> Launcher:
        found = self._get(self.namespace, [f"--selector={selector}"], PodList)
        if isinstance(found, Trouble):
            raise ProfilerError(f"cannot list the pods: {found.message}")
        if not found.items:
            where = f'the namespace "{self.namespace}"' if self.namespace else "your context's namespace"
            raise ProfilerError(
                f'no pod in {where} matches "{selector}". See `kubectl get pods --show-labels`, or give --namespace. '
                "A deleted pod's job is in its node's journal: run `jobs` in the daemon's pod there."
            )
        group = f"{found.items[0].metadata.namespace}/{selector}"[:200]
        return self._launcher({each.label: each for each in found.items}, job, group)

    def _launcher(self, pods: dict[str, PodState | Trouble], job: str | None, group: str) -> Launcher:
        launcher = Launcher("kubectl", {name: [] for name in pods}, job, explain=_explain, group=group, has_pods=True)
        agent = [*self.remote, AGENT] if self.remote else agent_command(None)  # An image may have no shell.
        for name, pod in pods.items():
            if isinstance(pod, Trouble):
                launcher.unusable[name] = pod
            elif trouble := pod.trouble(container := self.container or pod.job_container()):
                launcher.unusable[name] = trouble
            else:
                enter = ["exec", "--stdin", f"--container={container}", f"pod/{pod.metadata.name}"]
                launcher.commands[name] = [*self._command(pod.metadata.namespace), *enter, "--", *agent]
        return launcher

    def _command(self, namespace: str | None) -> list[str]:
        """Each value is one word with its flag, so that it cannot be taken for another flag."""
        flags = {"context": self.context, "namespace": namespace}
        return ["kubectl", *(f"--{flag}={value}" for flag, value in flags.items() if value)]

    def _get(self, namespace: str | None, words: Sequence[str], kind: type[T]) -> T | Trouble:
        command = [*self._command(namespace), "get", "pods", "--output=json", *words]
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=self.seconds)
        except subprocess.TimeoutExpired:
            return Trouble("timed_out", f"the cluster did not answer in {self.seconds:g} s. Check --context.")
        if done.returncode:
            stderr = done.stderr.decode(errors="replace")
            said = last_words(stderr.strip().rpartition("\n")[2]) or f"kubectl ended with status {done.returncode}"
            return _refusal(stderr) or Trouble("unreachable", f"{said}. `kubectl get pods` must work.")
        try:
            return msgspec.json.decode(done.stdout, type=kind)
        except msgspec.DecodeError as error:
            return Trouble("failed", f"kubectl printed something unexpected: {error}.")


def _refusal(stderr: str) -> Trouble | None:
    """The API server's."""
    said = last_words(stderr).removeprefix("Error from server ")
    if "(NotFound)" in stderr:
        return Trouble("gone", f"{said.removeprefix('(NotFound): ')}. See `kubectl get pods`, or give --namespace.")
    if re.search(r"\(Forbidden\)| is forbidden: ", stderr):
        rights = "You need get and list on pods, and get and create on pods/exec, in its namespace."
        return Trouble("forbidden", f"{said.removeprefix('(Forbidden): ')}. {rights}")
    return None


def _explain(status: int | None, stderr: str) -> Trouble | None:
    """A pod can change between its look-up and the command."""
    if refusal := _refusal(stderr):
        return refusal
    said = last_words(re.sub(r"command terminated with exit code \d+", "", stderr))
    if re.search("completed pod|container not found|container is not running|in CONTAINER_EXITED", stderr):
        return Trouble("ended", f"{said}. {IN_JOURNAL}")
    if missing := re.search(r'exec: \\?"(.+?)\\?": (executable file not found|stat )', stderr):
        advice = "Name the image's profiler-daemon with --remote-command, which needs no shell."
        return Trouble("not_installed", f"its image has no {missing[1]}. {advice}")
    if status in (126, 127):
        return Trouble(
            "not_installed",
            f"profiler-daemon was not found in it ({said}). Install this package in the job's image, "
            "or name it with --remote-command, or another container with --container.",
        )
    return None
