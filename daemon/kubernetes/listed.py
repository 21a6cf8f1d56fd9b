"""What a source of names says of one pod."""

from dataclasses import dataclass, field


@dataclass
class Listed:
    namespace: str
    name: str
    job: str | None  # The name of the Job, JobSet or PyTorchJob that it belongs to.
    containers: dict[str, str] = field(default_factory=dict)  # By id.
