"""One connection between the chief and another rank, watched by heartbeats."""

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, final

import numpy as np

from ._codec import Encoded, decode, encode

_LENGTH_BYTES = 8
_BEAT = Encoded()
_BEATS_PER_TIMEOUT = 8
# Below this, a copy is cheaper than a system call per chunk.
_JOINED_BYTES = 1 << 16


@final
class Link:
    def __init__(self, connection: socket.socket, peer: int, timeout: float) -> None:
        self.peer = peer
        self._timeout = timeout
        connection.setblocking(True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        limit = struct.pack("ll", int(timeout), int(timeout % 1 * 1e6))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        self._connection = connection
        self._sending = threading.Lock()
        self._lost = threading.Event()
        # A forked data loader would otherwise keep a dead rank's connection open.
        os.register_at_fork(after_in_child=connection.close)

    def listen(
        self, on_message: Callable[["Link", Any], None], on_loss: Callable[["Link", str], None]
    ) -> None:
        def read() -> None:
            try:
                while True:
                    if size := int.from_bytes(self._receive(_LENGTH_BYTES)):
                        on_message(self, decode(Encoded(self._receive(size))))
            except BlockingIOError:
                how = f"has been silent for {self._timeout:g} s: it is frozen, or its link is cut"
            except (EOFError, OSError):
                how = "died without a word: it was killed, crashed or ran out of memory"
            except Exception as error:  # With no reader, the job would hang.
                how = f"sent a message that could not be read ({error!r})"
            self._lost.set()
            on_loss(self, f"rank {self.peer} {how}")

        def beat() -> None:
            while not self._lost.wait(self._timeout / _BEATS_PER_TIMEOUT):
                self.send_encoded(_BEAT)

        for work in (read, beat):
            name = f"keras-dist-{work.__name__}-{self.peer}"
            threading.Thread(target=work, name=name, daemon=True).start()

    def wait_until_lost(self, seconds: float) -> None:
        self._lost.wait(seconds)

    def _receive(self, size: int) -> Any:
        data = np.empty(size, np.uint8)
        rest = data.data
        while rest:
            if not (count := self._connection.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data

    def send(self, *message: Any) -> None:
        self.send_encoded(encode(message))

    def send_last(self, deadline: float, *message: Any) -> None:
        """A short message, which is dropped rather than waited for if the peer is stuck."""
        if self._sending.acquire(timeout=max(0, deadline - time.monotonic())):
            with contextlib.suppress(OSError):
                self._connection.send(b"".join(_frame(encode(message))), socket.MSG_DONTWAIT)
            self._sending.release()

    def send_encoded(self, message: Encoded) -> None:
        # The reading thread reports a broken connection.
        with self._sending, contextlib.suppress(OSError):
            for chunk in _frame(message):
                self._connection.sendall(chunk)


def _frame(message: Encoded) -> list[Any]:
    chunks: list[Any] = [message.size.to_bytes(_LENGTH_BYTES), *message.chunks]
    return [b"".join(chunks)] if message.size < _JOINED_BYTES else chunks
