"""A real Slurm with the nodes n1 and n2, inside a `Cluster`."""

from support import wait_for

NODES = ("n1", "n2")


def start_slurm(cluster):
    """Returns each node's slurmd."""
    home = cluster.folder / "slurm"
    for name in ("state", *NODES):
        (home / name).mkdir(parents=True)
    settings = {
        "ClusterName": "fleet",
        "SlurmUser": "root",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPidFile": home / "slurmctld.pid",
        "StateSaveLocation": home / "state",
        "SlurmdPidFile": home / "%n.pid",
        "SlurmdSpoolDir": home / "%n",
        "SlurmdParameters": "config_overrides",
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "AuthType": "auth/none",
        "CredType": "cred/none",
        "MpiDefault": "none",
        "ProctrackType": "proctrack/linuxproc",
        "SchedulerParameters": "bf_interval=1",  # Only backfill starts a heterogeneous job, every 30 s by default.
        "SelectType": "select/cons_tres",
        "TaskPlugin": "task/none",
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    for port, node in enumerate(NODES, 7001):
        lines.append(f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=1")
    lines.append("PartitionName=all Nodes=ALL Default=YES State=UP\n")
    (home / "slurm.conf").write_text("\n".join(lines))
    cluster.environment["SLURM_CONF"] = home / "slurm.conf"
    cluster.start(["slurmctld", "-D"])
    nodes = {node: cluster.start(["slurmd", "-D", "-N", node]) for node in NODES}
    idle = ["sinfo", "--noheader", "--states=idle", "--format=%D"]
    wait_for(lambda: cluster.run(idle, check=False).stdout.strip() == "2", timeout=60)
    return nodes
