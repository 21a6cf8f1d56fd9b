"""`ProfilerActivity=PrivateUse1` in a job's environment, which stock torch ignores."""

import os
from typing import Any

import torch

from profiler_daemon import jobs

_torch_profile: Any = torch.profiler.profile
_supported: Any = torch.profiler.supported_activities
_ACTIVITY: Any = getattr(torch.profiler.ProfilerActivity, "PrivateUse1", None)  # A torch before 2.4 lacks it.


def _has_backend() -> bool:
    is_renamed = torch._C._get_privateuse1_backend_name() != "privateuseone"
    return is_renamed or _ACTIVITY in _supported()


class Profile(_torch_profile):  # type: ignore[misc]
    """torch's profile, with the PrivateUse1 activities added to those selected, if the environment asks."""

    _may_add_private_use = True

    def __init__(self, *, activities: Any = None, **kwargs: Any) -> None:
        is_asked = self._may_add_private_use and _ACTIVITY is not None and jobs.wants_private_use(os.environ)
        self._adds_private_use = is_asked and _has_backend()
        self._private_use_warning = jobs.NO_PRIVATE_USE if is_asked and not self._adds_private_use else ""
        if self._adds_private_use:
            activities = list(_supported() if activities is None else activities)
            if not any(_ACTIVITY in each if isinstance(each, dict) else each == _ACTIVITY for each in activities):
                activities.append(_ACTIVITY)
        super().__init__(activities=activities, **kwargs)

    @property
    def profiler(self) -> Any:
        return self._profiler

    @profiler.setter
    def profiler(self, profiler: Any) -> None:
        # torch passes on the activity of only one device, and drops this one if CUDA is selected too.
        if profiler is not None and self._adds_private_use:
            profiler.kineto_activities.add(_ACTIVITY)
        self._profiler = profiler


class CpuProfile(Profile):
    _may_add_private_use = False
