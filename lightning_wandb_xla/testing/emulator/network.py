"""One rank's Unix sockets, one to each other rank.

Guaranteed: messages between two ranks keep their order, every wait has a deadline, and a rank that has left or died is
noticed at once. No rank is a hub, so a group goes on whatever the ranks outside it do.

A message is a temporary file, and only its descriptor passes through a socket. So it arrives whole, and however large
it is, its sender does not wait.
"""

import contextlib
import dataclasses
import mmap
import os
import pickle
import socket
import struct
import tempfile
import time
from collections.abc import Iterable, Sequence
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from lightning_wandb_xla.testing.emulator.collectives import CollectiveError
from lightning_wandb_xla.testing.emulator.progress import Progress
from lightning_wandb_xla.util import threads
from lightning_wandb_xla.util.threads import T

#: The system cannot wait for many more seconds than this.
_LONGEST_WAIT = 2e6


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


class Network:
    def __init__(self, address: str, rank: int, world_size: int, timeout: float) -> None:
        """Connect to every other rank. The sockets' names begin with the address."""
        self._rank, self._timeout = rank, min(timeout, _LONGEST_WAIT)
        try:
            self._peers = {other: self._connect(address, other) for other in range(world_size) if other != rank}
        except TimeoutError:
            raise CollectiveError(f"Not all {world_size} cores had started after {timeout:g} s.") from None

    def _connect(self, address: str, other: int) -> socket.socket:
        """Of two ranks, the lower one listens. All take their peers in ascending order, so none waits in a circle."""
        name = f"\0{address}-{min(self._rank, other)}-{max(self._rank, other)}"  # it is no file, and leaves none behind
        with socket.socket(socket.AF_UNIX) as own:
            if other < self._rank:
                if not threads.poll(lambda: not own.connect_ex(name), self._timeout):
                    raise TimeoutError
                return _require_own_user(own).dup()
            own.bind(name)
            own.listen()
            own.settimeout(self._timeout)
            return _require_own_user(own.accept()[0])

    def exchange(self, members: Sequence[int], message: T) -> list[T]:
        """Send a message to the members, and return each one's, in their order. Raises ``PeerGone``."""
        late = {self._peers[member]: member for member in members if member != self._rank}
        _send(late, message)
        messages, deadline = dict.fromkeys(members, message), time.monotonic() + self._timeout
        while late:
            ready: list[Any] = wait(late, deadline - time.monotonic())
            if not ready:
                notice = ExitNotice(f"had not joined it after {self._timeout:g} s", is_healthy=True)
                raise PeerGone(min(late.values()), notice)
            for peer in ready:
                messages[late.pop(peer)] = _receive(peer)
            gone = [PeerGone(member, one) for member, one in messages.items() if isinstance(one, ExitNotice)]
            if gone:  # a rank that left by itself is the cause, and one whose collective failed is an effect
                raise min(gone, key=lambda one: one.notice.failed)
        return list(messages.values())

    def close(self, notice: ExitNotice) -> None:
        """Leave, and tell whoever waits for this rank from now on why it will not come."""
        peers, self._peers = self._peers.values(), {}
        with contextlib.suppress(OSError):  # with no room for the notice, they still learn that this rank has gone
            _send(peers, notice)
        for peer in peers:
            with peer, contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)  # a forked DataLoader worker may hold the descriptor too


def _require_own_user(peer: socket.socket) -> socket.socket:
    """Refuse another user's process. A socket's name can be guessed, and we unpickle what comes through it."""
    _, user = struct.unpack("iI", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 8))
    if user != os.geteuid():
        raise PermissionError("Another user's process has taken the place of an emulated core.")
    return peer


def _send(peers: Iterable[socket.socket], message: object) -> None:
    with tempfile.TemporaryFile() as file:
        pickle.dump(message, file)
        file.flush()
        descriptor = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", file.fileno()))
        for peer in peers:
            with contextlib.suppress(ConnectionError):  # it has gone, and _receive says why
                peer.sendmsg([b"."], [descriptor], socket.MSG_NOSIGNAL)


def _receive(peer: socket.socket) -> Any:
    """Return the next message of a peer that is ready."""
    try:
        (descriptor,) = socket.recv_fds(peer, 1, 1)[1]
    except (ConnectionError, ValueError):
        return ExitNotice("has gone: its process has ended")
    # To map the file leaves its position alone, which all its readers share.
    with open(descriptor, "rb"), mmap.mmap(descriptor, 0) as data:
        return pickle.loads(data)
