"""Which of a job's descendants load its data."""

from collections.abc import Hashable, Mapping

from profiler_daemon.analysis.profile import Owner, Profile, Role

_WORKER_NAME = "pt_data_worker"  # torch gives it to each worker's main thread.
_LOADER_WITH_WORKERS = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter"


def mark_workers(children: Mapping[Hashable, Owner], parents: Mapping[Hashable, Hashable]) -> None:
    """Those with torch's name for a worker, and what they start. `children` has parents before their children."""
    for key, child in children.items():
        parent = children.get(parents.get(key))
        if child.name == _WORKER_NAME or (parent and parent.role is Role.DATALOADER_WORKER):
            child.role = Role.DATALOADER_WORKER


def guess_workers(profile: Profile) -> None:
    """A job can rename its workers. If the trace shows that it has some and none is known, any child may be one."""
    has_workers = profile.trace and any(name.startswith(_LOADER_WITH_WORKERS) for name in profile.trace.names)
    if has_workers and not any(each.role is Role.DATALOADER_WORKER for each in profile.owners):
        for each in profile.owners:
            each.role = Role.DATALOADER_WORKER if each.role is Role.CHILD else each.role
