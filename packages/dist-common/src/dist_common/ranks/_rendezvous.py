"""How the ranks first find each other.

The chief listens only until all have arrived. The framework's coordinator then takes the same
port, so a job needs no more open ports than its scheduler declared.
"""

import contextlib
import json
import os
import random
import secrets
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from ..detection import RUN_ALONE, Address, Cluster
from ..log import logger
from . import handshake
from ._group import ProcessGroup
from ._identity import Identity
from ._link import Link
from ._script_end import watch_script
from ._secret import TOKEN, find_secret
from ._seeding import take_unless_seeded

#: A framework's own watch is a backstop: it must not speak before the group, which names the rank.
FRAMEWORK_GRACE_SECONDS = 60
_HELLO_SECONDS = 5.0
_INVITATION_BYTES = 1024
_RETRY_SECONDS = 0.05
_PATIENCE_SECONDS = 20.0


def check_not_started(cluster: Cluster, framework: str, has_started: bool) -> None:
    if has_started:
        raise RuntimeError(
            f"{cluster.launcher} started {cluster.world_size} processes, but {framework} is "
            "already running alone in this one. Open dist.scope() before making any tensor, "
            "dataset or model, or start the script with `keras-dist launch`."
        )


def meet(cluster: Cluster, timeout: float) -> ProcessGroup:
    assert cluster.coordinator is not None
    size = cluster.world_size
    indices = {cluster.rank, cluster.task[1]} if cluster.jobs else {cluster.rank}
    identity = Identity.of(cluster.launcher, indices, os.environ, sys.argv)
    terms = handshake.Handshake(size, find_secret(size, os.environ), identity)
    if cluster.rank:
        return _arrive(cluster.rank, cluster.coordinator, terms, timeout)
    if cluster.launcher == "Open MPI":
        _check_is_this_host(cluster.coordinator)
    with _listen(cluster.coordinator) as listener:
        return _receive(listener, terms, timeout)


def meet_through(
    broadcast: Callable[[bytes], bytes], rank: int, size: int, chief_host: str, timeout: float
) -> ProcessGroup:
    """For a framework that is connected already, and can pass on the chief's address.

    Its line is open to view, so it carries a name for the job, and no secret.
    """
    secret = find_secret(size, os.environ)
    if rank:
        host, port, name = json.loads(broadcast(bytes(_INVITATION_BYTES)))
        terms = handshake.Handshake(size, secret, Identity(name))
        return _arrive(rank, Address(host, port), terms, timeout)
    with _listen(Address(chief_host, 0)) as listener:
        name = secrets.token_hex(16)
        invitation = json.dumps([chief_host, listener.getsockname()[1], name])
        broadcast(invitation.encode().ljust(_INVITATION_BYTES))
        return _receive(listener, handshake.Handshake(size, secret, Identity(name)), timeout)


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


def _receive(listener: socket.socket, terms: handshake.Handshake, timeout: float) -> ProcessGroup:
    size = terms.size
    arrived: dict[int, socket.socket] = {}
    unproved: list[int] = []
    deadline, problem = time.monotonic() + timeout, None

    def missing() -> str:
        return ", ".join(str(rank) for rank in range(1, size) if rank not in arrived)

    while len(arrived) < size - 1 and not problem:
        listener.settimeout(max(0.01, min(_PATIENCE_SECONDS, deadline - time.monotonic())))
        if time.monotonic() > deadline:
            problem = (
                f"rank {missing()} did not arrive within {timeout:g} s. Check that every process "
                f"was started and can reach rank 0, or raise `timeout`. {RUN_ALONE}"
            )
            break
        try:
            connection, (host, *_) = listener.accept()
        except TimeoutError:
            if time.monotonic() < deadline:
                logger.info("Waiting for rank %s.", missing())
            continue
        arrival = _admit(connection, host, terms)
        if arrival is None:
            connection.close()
        elif arrival.rank in arrived:
            problem = (
                f"two processes arrived as rank {arrival.rank}, and none as rank {missing()}. Give "
                f"each process its own rank, and each job its own {TOKEN}."
            )
            arrived[-1] = connection
        else:
            arrived[arrival.rank] = connection
            unproved += [arrival.rank] * (not arrival.proved)
    listener.close()
    for connection in arrived.values():
        with contextlib.suppress(OSError):
            handshake.send(connection, [problem, not unproved])
    if problem:
        for connection in arrived.values():
            connection.close()
        raise RuntimeError(f"The job cannot start: {problem}")
    if unproved:
        logger.warning(
            "Rank %s joined without a secret in common with rank 0, so any process that reaches "
            "this port could have. Set the same %s for every rank.",
            ", ".join(map(str, sorted(unproved))),
            TOKEN,
        )
    connections = [arrived[rank] for rank in range(1, size)]
    hosts = _hosts(connections)
    links = [Link(connection, rank, timeout) for rank, connection in enumerate(connections, 1)]
    return _take_charge(ProcessGroup(0, hosts, links), None if unproved else terms.key)


def _admit(
    connection: socket.socket, host: str, terms: handshake.Handshake
) -> handshake.Arrival | None:
    """None for whatever is not a rank of this job, such as a health check."""
    try:
        return terms.admit(connection, _HELLO_SECONDS)
    except handshake.TurnedAwayError as reason:
        logger.warning("A process on %s was turned away: %s", host.removeprefix("::ffff:"), reason)
    except handshake.GARBLED:
        pass
    return None


def _hosts(connections: list[socket.socket]) -> list[str]:
    """Each rank's address as the chief sees it. Ranks on the chief's host share the chief's."""

    def plain(place: Any) -> Address:
        return Address(place[0].removeprefix("::ffff:"), 0)

    own = [plain(connection.getsockname()) for connection in connections]
    chief = min(own, key=lambda address: address.is_loopback)
    peers = [plain(connection.getpeername()) for connection in connections]
    return [(chief if peer.is_loopback else peer).host for peer in [chief, *peers]]


def _arrive(rank: int, chief: Address, terms: handshake.Handshake, timeout: float) -> ProcessGroup:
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
                    f"({error}). Check that it was started there, or raise `timeout`. {RUN_ALONE}"
                ) from None
            time.sleep(_RETRY_SECONDS)
    patience = timeout + _HELLO_SECONDS
    try:
        key = terms.introduce(connection, rank, patience)
        problem, all_proved = handshake.receive(connection, time.monotonic() + patience)
    except handshake.TurnedAwayError as reason:
        problem = f"rank {rank} cannot join rank 0 at {chief}: {reason}"
    except handshake.GARBLED:
        problem = (
            f"what listens at {chief} has died, or is no rank 0 of this release of keras-dist. "
            "Look at rank 0's output, or choose another port with KERAS_DIST_COORDINATOR=host:port."
        )
    if problem:
        connection.close()
        raise RuntimeError(f"The job cannot start: {problem}")
    group = ProcessGroup(rank, [""] * terms.size, [Link(connection, 0, timeout)])
    return _take_charge(group, key if all_proved else None)


def _take_charge(group: ProcessGroup, key: bytes | None) -> ProcessGroup:
    group.key = key
    watch_script(group.fail, group.leave)
    # Keras draws the seeds of unseeded layers from `random`.
    group.hosts, state = group.broadcast((group.hosts, random.getstate()), "the start")
    take_unless_seeded(state)
    return group
