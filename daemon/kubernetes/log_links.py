"""Pods from the links that the kubelet makes to their logs. Only the links are read, and no rights are needed."""

import contextlib
import os
import re

from profiler_daemon.daemon.kubernetes.listed import Listed

FOLDER = "/var/log/containers"
_LINK = re.compile(r".*-([0-9a-f]{64})\.log")
_TARGET = re.compile(r".*/([^/_]+)_([^/_]+)_([0-9a-f-]+)/([^/]+)/[^/]+")
# Without labels, a pod's job shows only in its name: a role and an index, or indexes and five generated letters.
_OF_JOB = re.compile(r"(.+?)(?:-(?:master|worker)-[0-9]+|(?:-[0-9]+)*-[bcdfghj-np-tv-xz24-9]{5})")


def read_links(folder: str) -> dict[str, Listed]:
    """By each pod's uid. Raises OSError."""
    found: dict[str, Listed] = {}
    for name in os.listdir(folder):
        with contextlib.suppress(OSError):
            if (link := _LINK.fullmatch(name)) and (target := _TARGET.fullmatch(os.readlink(f"{folder}/{name}"))):
                namespace, pod, uid, container = target.groups()
                job = _OF_JOB.fullmatch(pod)
                found.setdefault(uid, Listed(namespace, pod, job[1] if job else None)).containers[link[1]] = container
    return found
