"""One connection between the chief and another rank, watched by heartbeats."""

import contextlib
import os
import pickle
import socket
import struct
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, final

_BEAT = b""
_BEATS_PER_TIMEOUT = 8


@final
class Link:
    def __init__(self, connection: socket.socket, peer: int, timeout: float) -> None:
        self.peer = peer
        self._timeout = timeout
        connection.setblocking(True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        limit = struct.pack("ll", int(timeout), int(timeout % 1 * 1e6))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        self._connection = Connection(connection.detach())
        self._sending = threading.Lock()
        self._lost = threading.Event()
        # A forked data loader would otherwise keep a dead rank's connection open.
        os.register_at_fork(after_in_child=self._connection.close)

    def listen(
        self, on_message: Callable[["Link", Any], None], on_loss: Callable[["Link", str], None]
    ) -> None:
        def read() -> None:
            try:
                while True:
                    if (frame := self._connection.recv_bytes()) != _BEAT:
                        on_message(self, pickle.loads(frame))
            except BlockingIOError:
                how = f"has been silent for {self._timeout:g} s: it is frozen, or its link is cut"
            except (EOFError, OSError):
                how = "died without a word: it was killed, crashed or ran out of memory"
            self._lost.set()
            on_loss(self, f"rank {self.peer} {how}")

        def beat() -> None:
            while not self._lost.wait(self._timeout / _BEATS_PER_TIMEOUT):
                self._send(_BEAT)

        for work in (read, beat):
            name = f"keras-dist-{work.__name__}-{self.peer}"
            threading.Thread(target=work, name=name, daemon=True).start()

    def send(self, *message: Any) -> None:
        self._send(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def _send(self, frame: bytes) -> None:
        # The reading thread reports a broken connection.
        with self._sending, contextlib.suppress(OSError):
            self._connection.send_bytes(frame)
