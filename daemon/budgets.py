"""What each user's or pod's clients hold, against the limits."""

import resource
from collections.abc import Iterator

from profiler_daemon.collectors.base import Cost
from profiler_daemon.collectors.processes import Tenant
from profiler_daemon.config.schema import Limits
from profiler_daemon.daemon.connection import Connection
from profiler_daemon.daemon.peer import Peer
from profiler_daemon.daemon.requests import RefusedError
from profiler_daemon.daemon.subscription import Subscription
from profiler_daemon.units import MIB

MAX_CONNECTIONS = 4096  # Of all users but operators. With subordinate ids, one person can be many users.
_CLIENT_QUEUE = 64 * MIB
_USER_QUEUE = 128 * MIB
_ALL_QUEUES = 256 * MIB
_KEPT_DESCRIPTORS = 64  # For the shared collectors' files and for new clients.


class Budgets:
    def __init__(self) -> None:
        self.limits = Limits()
        self._users: dict[Tenant, set[Connection]] = {}

    def __iter__(self) -> Iterator[Connection]:
        for connections in self._users.values():
            yield from connections

    def __len__(self) -> int:
        return sum(map(len, self._users.values()))

    def check_connection(self, peer: Peer) -> None:
        if len(self._users.get(peer.tenant, ())) >= self.limits.connections_per_user:
            raise _over("connections", self.limits.connections_per_user)
        if not peer.is_operator and len(self) >= MAX_CONNECTIONS:
            raise RefusedError("limit", f"the daemon serves at most {MAX_CONNECTIONS} clients. Try later.")

    def add(self, connection: Connection) -> None:
        self._users.setdefault(connection.peer.tenant, set()).add(connection)
        connection.on_close.append(lambda: self._remove(connection))

    def _remove(self, connection: Connection) -> None:
        self._users[connection.peer.tenant].remove(connection)
        if not self._users[connection.peer.tenant]:
            del self._users[connection.peer.tenant]

    def check_subscription(self, peer: Peer) -> None:
        held = sum(isinstance(each.holder, Subscription) for each in self._users[peer.tenant])
        if held >= self.limits.subscriptions_per_user:
            raise _over("subscriptions", self.limits.subscriptions_per_user)

    def queue_room(self, connection: Connection) -> int:
        return min(
            _CLIENT_QUEUE - connection.outbox.size,
            _USER_QUEUE - sum(each.outbox.size for each in self._users.get(connection.peer.tenant, ())),
            _ALL_QUEUES - sum(each.outbox.size for each in self),
        )

    def spare(self, peer: Peer) -> Cost:
        """How much more this user's followers may hold."""
        descriptors, ring_memory = self.limits.events_per_user, self.limits.ring_memory_per_user
        left = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _KEPT_DESCRIPTORS
        for connection in self:
            cost = connection.holder.cost() if connection.holder else Cost()
            left -= cost.descriptors + 2  # Its socket and its pidfd.
            if connection.peer.tenant == peer.tenant:
                descriptors -= cost.descriptors
                ring_memory -= cost.ring_memory
        return Cost(min(descriptors, left), ring_memory)


def _over(what: str, limit: int) -> RefusedError:
    return RefusedError(
        "limit", f"a user or a pod has at most {limit} {what}. End one, or raise limits.{what}_per_user."
    )
