"""One rank's Unix sockets, one to each other rank.

Guaranteed: messages between two ranks keep their order, every wait has a deadline, and a rank that has left or died is
noticed at once. No rank is a hub, so a group goes on whatever the ranks outside it do.
"""

import contextlib
import dataclasses
import os
import pickle
import select
import socket
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from lightning_wandb_xla.testing.emulator.collectives import CollectiveError
from lightning_wandb_xla.testing.emulator.progress import Progress
from lightning_wandb_xla.util import threads

T = TypeVar("T")
#: So many bytes give a message's length.
_HEADER = 8
_EXIT_NOTICE_TIMEOUT = 1.0
_LONGEST_POLL_MS = 2e9


class ExitNotice(NamedTuple):
    """A rank's last message. ``how`` follows "core 2", and is a whole error message if a collective failed there."""

    how: str
    failed: bool = False
    #: Nothing went wrong on that rank, so the fault is in who calls or runs the collective.
    is_healthy: bool = False
    progress: Progress | None = None


@dataclasses.dataclass
class PeerGone(Exception):
    """A rank will not answer."""

    rank: int
    notice: ExitNotice


class _Peer:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket, self._unsent, self._unread = connection, bytearray(), bytearray()

    def send(self, data: bytes = b"") -> bool:
        """Queue ``data``, send as much as the socket takes now, and return whether anything is left."""
        self._unsent += data
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            return True
        except OSError:  # the other side has gone, and receive() says why
            self._unsent.clear()
        return False

    def receive(self) -> Any:
        """Return the next message, or None if it has not come yet."""
        nothing: ExitNotice | None = ExitNotice("has gone: its process has ended")
        try:
            for data in iter(lambda: self.socket.recv(1 << 18), b""):
                self._unread += data
        except BlockingIOError:
            nothing = None
        except OSError:
            pass
        end = _HEADER + int.from_bytes(self._unread[:_HEADER], "big")
        if len(self._unread) < end:
            return nothing
        message = pickle.loads(self._unread[_HEADER:end])
        del self._unread[:end]
        return message


class Network:
    def __init__(self, address: str, rank: int, world_size: int, timeout: float) -> None:
        """Connect to every other rank. The sockets' paths begin with the address."""
        self._rank, self._timeout = rank, timeout
        try:
            self._peers = {other: _Peer(self._connect(address, other)) for other in range(world_size) if other != rank}
        except TimeoutError:
            raise CollectiveError(f"Not all {world_size} cores had started after {timeout:g} s.") from None

    def _connect(self, address: str, other: int) -> socket.socket:
        """Of two ranks, the lower one listens. All take their peers in ascending order, so none waits in a circle."""
        path = f"{address}-{min(self._rank, other)}-{max(self._rank, other)}"
        with socket.socket(socket.AF_UNIX) as own:
            if other < self._rank:
                if not threads.poll(lambda: not own.connect_ex(path), self._timeout):
                    raise TimeoutError
                return own.dup()
            own.bind(path)
            try:
                own.listen()
                own.settimeout(self._timeout)
                return own.accept()[0]
            finally:
                os.unlink(path)

    def exchange(self, members: Sequence[int], message: T) -> list[T]:
        """Send a message to the members, and return each one's, in their order. Raises ``PeerGone``."""
        peers = {member: self._peers[member] for member in members if member != self._rank}
        messages: dict[int, Any] = {**dict.fromkeys(members), self._rank: message}
        data, deadline = _serialize(message), time.monotonic() + self._timeout
        while True:
            poll, late = select.poll(), []
            for member, peer in peers.items():
                is_sending = peer.send(data)
                messages[member] = messages[member] or peer.receive()
                events = select.POLLOUT * is_sending | select.POLLIN * (not messages[member])
                if events:
                    poll.register(peer.socket, events)
                    late.append(member)
            data = b""
            gone = [PeerGone(member, one) for member, one in messages.items() if isinstance(one, ExitNotice)]
            if gone:  # a rank that left by itself is the cause, and one whose collective failed is an effect
                raise min(gone, key=lambda one: one.notice.failed)
            if not late:
                return list(messages.values())
            if not poll.poll(min(max(deadline - time.monotonic(), 0) * 1000, _LONGEST_POLL_MS)):
                raise PeerGone(late[0], ExitNotice(f"had not joined it after {self._timeout:g} s", is_healthy=True))

    def close(self, notice: ExitNotice) -> None:
        """Leave, and tell whoever waits for this rank from now on why it will not come."""
        peers, self._peers = self._peers.values(), {}
        slow = [peer for peer in peers if peer.send(_serialize(notice))]
        threads.poll(lambda: not sum(map(_Peer.send, slow)), _EXIT_NOTICE_TIMEOUT)
        for peer in peers:
            with peer.socket, contextlib.suppress(OSError):
                peer.socket.shutdown(socket.SHUT_RDWR)  # a forked DataLoader worker may hold the descriptor too


def _serialize(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(_HEADER, "big") + data
