"""A real Kubernetes cluster of one node, in namespaces and cgroups of its own that end with it. It needs root.

In a test, take the fixture `cluster` of tests/kubernetes/conftest.py, which all modules there share:

    cluster.apply(pod("job", [PYTHON, "-c", "..."], resources={"limits": {"cpu": "300m"}}))
    cluster.wait_until_running("job")
    cluster.install_chart(metrics={"enabled": True})  # The daemon. `helm uninstall profiler-daemon` removes it.
    cluster.kubectl("logs", "job").stdout
    cluster.cli("trace", "--pod", "default/job", "-o", folder)  # As root on the node, with kubectl and its context.
    cluster.run(["any", "command"], check=False)  # The same options as `support.run`.

By hand, this starts a cluster, runs one command on its node, and ends the cluster:

    PYTHONPATH=tests .venv/bin/python -m support.kubernetes bash my-script.sh

The node shares the machine's files, except /run, /var/lib and /var/log, where its components' logs are. It has no route
to anything else. Pods reach each other by address and the API server at its service's, and have no DNS.
The one image, `IMAGE`, holds only busybox. `pod` mounts /usr, this Python and this checkout on it.
"""

import contextlib
import hashlib
import io
import json
import os
import secrets
import select
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

from support import COMMAND, ROOT, run, wait_for

TOOLS = ROOT / ".venv-kubernetes/bin"
NODE, IMAGE = "node1", "localhost/busybox:test"
CHART = ROOT / "deploy/helm/profiler-daemon"
PYTHON = sys.executable
SOCKET_FOLDER = "/run/profiler-daemon"
PATIENCE = 120

_HOME = Path("/run/kubernetes")
_PLUGINS = Path("/usr/lib/cni")
_NODE_ADDRESS, _PODS, _SERVICES, _API = "192.0.2.1", "198.51.100.0/24", "203.0.113.0/24", "203.0.113.1"
_MYSELF = [PYTHON, "-m", "support.kubernetes"]
_ENVIRONMENT = {
    "PATH": f"{TOOLS}:{Path(PYTHON).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
    "KUBECONFIG": f"{_HOME}/admin.json",
    "KUBECACHEDIR": f"{_HOME}/cache",
    **{f"HELM_{kind}_HOME": f"{_HOME}/helm" for kind in ("CACHE", "CONFIG", "DATA")},
    "NO_PROXY": "*",
    "no_proxy": "*",
    "PROFILER_DAEMON_SOCKET": f"{SOCKET_FOLDER}/daemon.sock",
}

needs_helm = pytest.mark.skipif(not (TOOLS / "helm").exists(), reason="needs helm, from `make peers`")


def why_no_cluster():
    if os.geteuid() != 0:
        return "needs root"
    if not (TOOLS / "kubelet").exists():
        return "needs Kubernetes, from `make peers`"
    if not all(shutil.which(name, path=_ENVIRONMENT["PATH"]) for name in ("containerd", "runc", "busybox")):
        return "needs the packages containerd, runc and busybox-static"
    return None if (_PLUGINS / "bridge").exists() else "needs the package containernetworking-plugins"


def _borrowed():
    """The machine's folders that stand in for an image's files."""
    paths = {Path("/usr"), Path(sys.base_prefix), Path(sys.prefix), ROOT}
    return sorted(path for path in paths if not paths & set(path.parents))


def image_files():
    """The volumes and the mounts that give `IMAGE` a shell, Python, torch and the product."""
    paths = {f"image-{number}": str(path) for number, path in enumerate(_borrowed())}
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in paths.items()]
    return volumes, [{"name": name, "mountPath": path, "readOnly": True} for name, path in paths.items()]


def pod(name, command, *, namespace="default", labels=None, uid=1000, env=None, socket=True, shared=None, **container):
    """A pod's manifest. Its container, "main", has no capabilities. `shared` is a folder of the test's to mount."""
    volumes, mounts = image_files()
    if socket:
        volumes.append({"name": "socket", "hostPath": {"path": SOCKET_FOLDER, "type": "DirectoryOrCreate"}})
        mounts.append({"name": "socket", "mountPath": SOCKET_FOLDER, "readOnly": True})
    if shared:
        volumes.append({"name": "shared", "hostPath": {"path": str(shared)}})
        mounts.append({"name": "shared", "mountPath": str(shared)})
    variables = {"USER": f"user{uid}", "OMP_NUM_THREADS": 1} | (env or {})
    main = {
        "name": "main",
        "image": IMAGE,
        "command": list(map(str, command)),
        "env": [{"name": key, "value": str(value)} for key, value in variables.items()],
        "resources": {"requests": {"cpu": "100m"}},  # With none, a pod gets next to no CPU beside one that has some.
        "volumeMounts": mounts,
        "securityContext": {
            "runAsUser": uid,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "labels": labels or {}},
        "spec": {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "volumes": volumes,
            "containers": [main | container],
        },
    }


class Kubernetes:
    """A context manager. The cluster also ends if this process is killed."""

    def __enter__(self):
        environment = _ENVIRONMENT | {"PYTHONPATH": str(ROOT / "tests")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._keeper = subprocess.Popen([*_MYSELF, "--keeper"], env=environment, start_new_session=True, **pipes)
        try:
            self.pid = int(self._keeper.stdout.readline() or 0)  # Of the node's first process.
            assert self.pid, "the cluster did not start. Its logs are on stderr"
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._keeper.communicate(timeout=PATIENCE)
        assert self._keeper.returncode == 0, "the cluster's cgroups were not removed"

    def command(self, words, cwd=None):
        """`words` as a command that runs on the node."""
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup"]
        variables = [f"{key}={value}" for key, value in _ENVIRONMENT.items()]
        return [*enter, "env", f"--chdir={cwd or os.getcwd()}", *variables, *map(str, words)]

    def run(self, words, cwd=None, env=None, **options):
        variables = [f"{key}={value}" for key, value in (env or {}).items()]
        return run(self.command(["env", *variables, *words], cwd), **options)

    def cli(self, *words, **options):
        return self.run([*COMMAND, *words], **options)

    def kubectl(self, *words, **options):
        return self.run(["kubectl", *words], **options)

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json").stdout)

    def apply(self, *manifests):
        self.kubectl(
            "apply", "--filename=-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        )

    def install_chart(self, namespace="default", **values):
        """Installs or upgrades the release "profiler-daemon", and returns once its new pod is ready."""
        volumes, mounts = image_files()
        image = dict(zip(("repository", "tag"), IMAGE.split(":"), strict=True))
        values = {"image": image, "extraVolumes": volumes, "extraVolumeMounts": mounts} | values
        words = ["upgrade", "--install", "profiler-daemon", CHART, "--namespace", namespace, "--create-namespace"]
        self.run(["helm", *words, "--values=-"], input=json.dumps(values))
        self.kubectl("rollout", "status", "daemonset/profiler-daemon", "--namespace", namespace, timeout=PATIENCE)

    def add_namespace(self, name, labels=None):
        """With the account that its pods would otherwise have to wait for."""
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels or {}}})
        self.wait_for(lambda: not self.kubectl("get", "-n", name, "serviceaccount/default", check=False).returncode)

    def wait_until_running(self, name, namespace="default"):
        self.wait_for(lambda: self.get("pod", name, "-n", namespace)["status"]["phase"] != "Pending")

    def wait_for(self, condition, timeout=PATIENCE):
        """As `support.wait_for`, but it asks less often, and a failure shows the pods and their events."""
        try:
            return wait_for(lambda: condition() or time.sleep(0.3), timeout)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.kubectl('get', 'pods,events', '-A', check=False).stdout}") from None


def _hierarchies():
    """Each cgroup mount's point, type and options."""
    listed = run(["findmnt", "--raw", "--noheadings", "--types=cgroup,cgroup2", "--output=TARGET,FSTYPE,FS-OPTIONS"])
    return [line.split() for line in listed.stdout.splitlines()]


def _keep():
    """Holds the node in cgroups under our own until stdin closes, and then removes them."""
    ours = [line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    with contextlib.ExitStack() as stack:
        groups = []
        for point, kind, options in _hierarchies():
            offered = {""} if kind == "cgroup2" else set(options.split(","))
            parent = Path(point + next(path for names, path in ours if set(names.split(",")) <= offered))
            groups.append(group := parent / f"profiler-daemon-kubernetes-{os.getpid()}")
            group.mkdir()
            stack.callback(wait_for, lambda group=group: _remove(group), 60)
            for name in ("cpuset.cpus", "cpuset.mems") if "cpuset" in offered else ():
                (group / name).write_text((parent / name).read_text())
            if "cpu" in offered:  # A busy machine would otherwise give the whole cluster one process's share.
                (group / "cpu.shares").write_text("8192")
        private = ["--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup", "--mount-proc", "--kill-child"]
        node = subprocess.Popen(
            ["unshare", *private, *_MYSELF, "--node"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            preexec_fn=lambda: [(group / "cgroup.procs").write_text("0") for group in groups],
        )
        stack.callback(node.wait)
        stack.callback(node.kill)
        if node.stdout in select.select([node.stdout, sys.stdin], [], [])[0] and node.stdout.readline():
            first = int(run(["pgrep", "--parent", node.pid]).stdout)
            print(first, flush=True)
            sys.stdin.read()
            with contextlib.suppress(ProcessLookupError):
                os.kill(first, signal.SIGTERM)
            node.wait(60)


def _remove(group):
    for folder, _, _ in os.walk(group, topdown=False):
        with contextlib.suppress(OSError):  # Its processes are still exiting.
            os.rmdir(folder)
    return not group.exists()


def _mount(*words, **options):
    run(["mount", "--no-mtab", *words], **options)


def _cover(path, text):
    """The node reads `text` there, and the machine's own file is untouched."""
    stand_in = _HOME / path.replace("/", "-")
    stand_in.write_text(f"{text}\n")
    _mount("--bind", stand_in, path)


def _isolate():
    # Mounted anew, a hierarchy has this cgroup namespace's root.
    hierarchies = _hierarchies()
    run(["umount", "--no-mtab", "--lazy", *(point for point, _, _ in hierarchies)])
    _mount("--types=sysfs", "--read-only", "sysfs", "/sys")
    _mount("--types=tmpfs", "tmpfs", "/sys/fs/cgroup")
    for point, kind, options in hierarchies:
        _mount("--mkdir", f"--types={kind}", f"--options={options}", kind, point)
    kept = {path: os.open(path, os.O_PATH) for path in _borrowed()}
    for folder in ("/run", "/var/lib", "/var/log"):
        _mount("--types=tmpfs", "--options=mode=755", "tmpfs", folder)
    for path, fd in kept.items():
        if not path.exists():
            _mount("--mkdir", "--no-canonicalize", "--rbind", f"/proc/self/fd/{fd}", path, pass_fds=[fd])
    _HOME.mkdir()
    os.chdir(_HOME)

    # The kubelet insists on these, which are the whole machine's. Only the network's settings stay writable.
    _mount("--bind", "/proc/sys/net", "/proc/sys/net")
    _mount("--rbind", "/proc/sys", "/proc/sys")
    _mount("--options=remount,bind,ro", "/proc/sys")
    for name, value in {
        "kernel/keys/root_maxbytes": 25_000_000,
        "kernel/keys/root_maxkeys": 1_000_000,
        "kernel/panic": 10,
        "kernel/panic_on_oops": 1,
        "vm/overcommit_memory": 1,
        "vm/panic_on_oom": 0,
    }.items():
        _cover(f"/proc/sys/{name}", value)
    _mount("--bind", "/dev/null", "/dev/kmsg")
    socket.sethostname(NODE)
    _cover("/etc/hosts", f"127.0.0.1 localhost {NODE}")
    _mount("--make-rshared", "/")

    # The API server listens at its service's own address, so no kube-proxy is needed.
    steps = ["link set lo up", "link add uplink type bridge", "link set uplink up"]
    steps += [f"address add {address}/32 dev uplink" for address in (_NODE_ADDRESS, _API)]
    run(["ip", "-batch", "-"], input="\n".join(steps))


def _tar(files, links=None, folders=None):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:

        def add(name, content=b"", **facts):
            entry = tarfile.TarInfo(name)
            for key, value in ({"size": len(content), "mode": 0o755} | facts).items():
                setattr(entry, key, value)
            archive.addfile(entry, io.BytesIO(content))

        for name, mode in (folders or {}).items():
            add(name, type=tarfile.DIRTYPE, mode=mode)
        for name, content in files.items():
            add(name, content)
        for name, target in (links or {}).items():
            add(name, type=tarfile.SYMTYPE, linkname=target)
    return packed.getvalue()


def _image():
    """As `docker save` writes one."""
    links = {name: f"usr/{name}" for name in ("bin", "lib", "lib64", "sbin")} | {"var/run": "/run"}
    links |= {f"busybox/{name}": "busybox" for name in run(["busybox", "--list"]).stdout.split() if name != "busybox"}
    folders = dict.fromkeys(("busybox", "etc", "run", "var"), 0o755) | {"tmp": 0o1777}
    layer = _tar({"busybox/busybox": Path(shutil.which("busybox")).read_bytes()}, links, folders)
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
        "config": {"Env": [f"PATH={Path(PYTHON).parent}:/usr/bin:/busybox"], "Cmd": ["/busybox/sleep", "inf"]},
    }
    manifest = [{"RepoTags": [IMAGE], "Config": "config", "Layers": ["layer"]}]
    return _tar({"layer": layer, "config": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()})


def _configure():
    token = secrets.token_hex()
    Path("users.csv").write_text(f"{token},admin,admin,system:masters\n")
    run(["openssl", "ecparam", "-genkey", "-noout", "-name", "prime256v1", "-out", "signing.key"])
    Path("image.tar").write_bytes(_image())
    Path("containerd.toml").write_text(f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]  # It would write to /opt.
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{IMAGE}"
        restrict_oom_score_adj = true
        [plugins."io.containerd.grpc.v1.cri".cni]
        bin_dir = "{_PLUGINS}"
        conf_dir = "{_HOME}/network"
    """)
    bridge = {"type": "bridge", "isDefaultGateway": True, "ipam": {"type": "host-local", "subnet": _PODS}}
    server = {"server": f"https://{_API}", "certificate-authority": f"{_HOME}/apiserver.crt"}
    Path("network").mkdir()
    for name, content in {
        "network/bridge.conflist": {"cniVersion": "1.0.0", "name": "bridge", "plugins": [bridge]},
        "admin.json": {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        },
        "kubelet.json": {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": "127.0.0.1",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "evictionHard": {"memory.available": "1Mi"},  # How full the machine is must not decide a test.
            "imageGCHighThresholdPercent": 100,
            "failSwapOn": False,
            "makeIPTablesUtilChains": False,
            "oomScoreAdj": 0,
            "resolvConf": "",
            "volumePluginDir": f"{_HOME}/plugins",
        },
    }.items():
        Path(name).write_text(json.dumps(content))


def _start(program, **flags):
    with open(f"/var/log/{program}.log", "w") as log:
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        subprocess.Popen([program, *words], stdout=log, stderr=log)


def _until_succeeds(line):
    try:
        wait_for(lambda: run(line.split(), check=False).returncode == 0 or time.sleep(0.2), PATIENCE)
    except AssertionError:
        logs = run(["tail", *Path("/var/log").glob("*.log")]).stdout
        sys.exit(f"{logs}\n`{line}` still fails: {run(line.split(), check=False).stderr}")


def _be_node():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # The kernel then kills the rest of the pid namespace.
    _isolate()
    _configure()
    store = "http://127.0.0.1:2379"
    _start("etcd", data_dir="etcd", listen_client_urls=store, advertise_client_urls=store)
    _start("containerd", config="containerd.toml")
    _start(
        "kube-apiserver",
        etcd_servers=store,
        bind_address=_API,
        advertise_address=_API,
        secure_port=443,
        cert_dir=_HOME,
        service_cluster_ip_range=_SERVICES,
        endpoint_reconciler_type="none",
        kubelet_preferred_address_types="Hostname",
        authorization_mode="RBAC",
        token_auth_file="users.csv",
        service_account_issuer="test",
        service_account_key_file="signing.key",
        service_account_signing_key_file="signing.key",
    )
    _until_succeeds("ctr --namespace k8s.io images import image.tar")
    _until_succeeds("kubectl get --raw /readyz")
    alone = {"kubeconfig": "admin.json", "leader_elect": "false", "secure_port": 0}
    _start("kubelet", kubeconfig="admin.json", config="kubelet.json", node_ip=_NODE_ADDRESS)
    _start("kube-scheduler", **alone)
    _start("kube-controller-manager", root_ca_file="apiserver.crt", flex_volume_plugin_dir="plugins", **alone)
    _until_succeeds(f"kubectl wait node/{NODE} --for=condition=Ready --timeout=1s")
    _until_succeeds("kubectl get serviceaccount/default configmap/kube-root-ca.crt")
    print("ready", flush=True)
    while True:  # As the first process, it inherits the containers' shims.
        os.wait()


if __name__ == "__main__":
    if role := {"--keeper": _keep, "--node": _be_node}.get(sys.argv[1]):
        role()
    else:
        with Kubernetes() as cluster:
            sys.exit(subprocess.call(cluster.command(sys.argv[1:])))
