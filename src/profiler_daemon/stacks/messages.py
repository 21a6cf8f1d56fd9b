"""What a reader and its starter say to each other. Each message is a list, in one packet.

To the reader      start RATE CLOCK_OFFSET HAS_LEAVES; stop; names PID [[TID, NAME]…];
                   memory PID, with a descriptor or a reason
From the reader    started; stopped; failed REASON; names; open PID
To a watcher too   job SOCKET IDENTITY; steps IDENTITY COUNT TIME USUAL LONGEST TID; collectives SUMMARY
From a watcher too collectives
"""

import socket
from collections.abc import Sequence
from typing import Any

import msgpack

LONGEST = 1 << 16


def send(connection: socket.socket, message: Sequence[object], fds: Sequence[int] = ()) -> None:
    """Never waits. Raises BlockingIOError if the other side has not read for long."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fd.to_bytes(4, "little")) for fd in fds]
    data = msgpack.packb(message, unicode_errors="replace")
    connection.sendmsg([data], rights, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> tuple[list[Any], int | None]:
    """The list is empty once the other side has closed."""
    try:
        data, fds, _, _ = socket.recv_fds(connection, LONGEST, 1)
    except ConnectionResetError:  # It left something unread. That is said once, and before its last words.
        data, fds, _, _ = socket.recv_fds(connection, LONGEST, 1)
    return msgpack.unpackb(data) if data else [], fds[0] if fds else None
