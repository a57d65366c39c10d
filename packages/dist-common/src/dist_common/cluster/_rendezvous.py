"""How the ranks first find each other.

The chief listens only until all have arrived. The framework's coordinator then takes the same
port, so a job needs no more open ports than its scheduler declared.
"""

import atexit
import contextlib
import hmac
import json
import os
import random
import secrets
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from .._log import logger
from ._cluster import Address, Cluster
from ._group import Group
from ._link import Link

#: A framework's own watch is a backstop: it must not speak before the group, which names the rank.
FRAMEWORK_GRACE_SECONDS = 60
_HELLO_SECONDS = 5.0
_HELLO_BYTES = 1024
_RETRY_SECONDS = 0.05
_PATIENCE_SECONDS = 20.0


def check_not_started(cluster: Cluster, framework: str, has_started: bool) -> None:
    if has_started:
        raise RuntimeError(
            f"{cluster.launcher} started {cluster.world_size} processes, but {framework} is "
            "already running alone in this one. Open dist.scope() before making any tensor, "
            "dataset or model, or start the script with `keras-dist launch`."
        )


def meet(cluster: Cluster, timeout: float) -> Group:
    assert cluster.coordinator is not None
    token = os.environ.get("KERAS_DIST_TOKEN", "").strip()
    if cluster.rank:
        return _arrive(cluster.rank, cluster.world_size, cluster.coordinator, token, timeout)
    if cluster.launcher == "Open MPI":
        _check_is_this_host(cluster.coordinator)
    with _listen(cluster.coordinator) as listener:
        return _receive(listener, cluster.world_size, token, timeout)


def meet_through(
    broadcast: Callable[[bytes], bytes], rank: int, size: int, chief_host: str, timeout: float
) -> Group:
    """For a framework that is connected already, and can pass on the chief's address."""
    if rank:
        host, port, token = json.loads(broadcast(bytes(_HELLO_BYTES)))
        return _arrive(rank, size, Address(host, port), token, timeout)
    with _listen(Address(chief_host, 0)) as listener:
        token = secrets.token_hex(16)
        broadcast(_padded([chief_host, listener.getsockname()[1], token]))
        return _receive(listener, size, token, timeout)


def _check_is_this_host(address: Address) -> None:
    family, *_, place = socket.getaddrinfo(address.host, 0, type=socket.SOCK_STREAM)[0]
    try:
        socket.create_server(place, family=family).close()
    except OSError:
        raise RuntimeError(
            f"The ranks look for rank 0 at {address.host}, but it runs on {socket.gethostname()}. "
            f"Add `-x KERAS_DIST_COORDINATOR={socket.gethostname()}:{address.port}` to mpirun."
        ) from None


def _listen(address: Address) -> socket.socket:
    try:
        if address.is_loopback:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        # A host's own name may resolve to its loopback, or to a service in front of it.
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(
            ("", address.port), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN
        )
    except OSError as error:
        raise RuntimeError(
            f"Rank 0 cannot listen on {address} ({error.strerror}). End the job that uses that "
            "port, or choose another with KERAS_DIST_COORDINATOR=host:port."
        ) from None


def _receive(listener: socket.socket, size: int, token: str, timeout: float) -> Group:
    arrived: dict[int, socket.socket] = {}
    deadline, problem = time.monotonic() + timeout, None
    while len(arrived) < size - 1 and not problem:
        missing = ", ".join(str(rank) for rank in range(1, size) if rank not in arrived)
        listener.settimeout(max(0.01, min(_PATIENCE_SECONDS, deadline - time.monotonic())))
        try:
            connection = listener.accept()[0]
        except TimeoutError:
            if time.monotonic() < deadline:
                logger.info("Waiting for rank %s.", missing)
                continue
            problem = (
                f"rank {missing} did not arrive within {timeout:g} s. Check that every process "
                "was started and can reach rank 0, or raise `timeout`."
            )
            break
        hello = _hello_of(connection, token)
        if hello is None:
            connection.close()
        elif hello[1] != size or hello[0] in arrived:
            problem = f"a process arrived as rank {hello[0]} of {hello[1]}, but this job has "
            problem += f"{size} ranks and waits for {missing}. Give each process its own rank."
            arrived[-1] = connection
        else:
            arrived[hello[0]] = connection
    listener.close()
    for connection in arrived.values():
        with contextlib.suppress(OSError):
            connection.sendall(_padded([problem and problem[:900], token]))
    if problem:
        for connection in arrived.values():
            connection.close()
        raise RuntimeError(f"The job cannot start: {problem}")
    connections = [arrived[rank] for rank in range(1, size)]
    hosts = _hosts(connections)
    links = [Link(connection, rank, timeout) for rank, connection in enumerate(connections, 1)]
    return _take_charge(Group(0, hosts, links))


def _hello_of(connection: socket.socket, token: str) -> tuple[int, int] | None:
    """None for whatever is not a rank of this job, such as a health check."""
    connection.settimeout(_HELLO_SECONDS)
    try:
        rank, size, theirs = _read(connection)
        valid = hmac.compare_digest(theirs.encode(), token.encode()) and 0 < rank < size
    except (OSError, ValueError, TypeError, AttributeError):
        return None
    return (rank, size) if valid else None


def _hosts(connections: list[socket.socket]) -> list[str]:
    """Each rank's address as the chief sees it. Ranks on the chief's host share the chief's."""

    def plain(place: Any) -> Address:
        return Address(place[0].removeprefix("::ffff:"), 0)

    own = [plain(connection.getsockname()) for connection in connections]
    chief = min(own, key=lambda address: address.is_loopback)
    peers = [plain(connection.getpeername()) for connection in connections]
    return [(chief if peer.is_loopback else peer).host for peer in [chief, *peers]]


def _arrive(rank: int, size: int, chief: Address, token: str, timeout: float) -> Group:
    deadline = time.monotonic() + timeout
    while True:
        try:
            # The name may not resolve yet, and the chief may not be listening yet.
            connection = socket.create_connection(chief, min(timeout, _HELLO_SECONDS))
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"The job cannot start: rank 0 did not answer at {chief} within {timeout:g} s "
                    f"({error}). Check that it was started there, or raise `timeout`."
                ) from None
            time.sleep(_RETRY_SECONDS)
    connection.settimeout(timeout + _HELLO_SECONDS)
    try:
        connection.sendall(_padded([rank, size, token]))
        problem, theirs = _read(connection)
        if theirs != token:
            raise ValueError("wrong token")
    except (OSError, ValueError, TypeError):
        problem = f"rank 0 at {chief} has died, or belongs to another job or KERAS_DIST_TOKEN."
    if problem:
        connection.close()
        raise RuntimeError(f"The job cannot start: {problem}")
    return _take_charge(Group(rank, [""] * size, [Link(connection, 0, timeout)]))


def _take_charge(group: Group) -> Group:
    sys.excepthook = lambda kind, error, traceback: group.fail(error)
    atexit.register(group.leave)
    # Keras draws the seeds of unseeded layers from `random`.
    group.hosts, state = group.broadcast((group.hosts, random.getstate()), "the start")
    random.setstate(state)
    return group


def _padded(value: object) -> bytes:
    """Of a fixed size and in JSON, since nothing is known yet about the other side."""
    return json.dumps(value).encode().ljust(_HELLO_BYTES)


def _read(connection: socket.socket) -> Any:
    data = b""
    while len(data) < _HELLO_BYTES and (part := connection.recv(_HELLO_BYTES - len(data))):
        data += part
    return json.loads(data)
