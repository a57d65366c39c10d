"""The ranks' control connection, through the chief: plain data and signs of life.

Tensors travel by the framework's collectives, which can neither name a rank that is missing
nor tell that two ranks are making different calls.
"""

import contextlib
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar, final

from ..detection import LOOPBACK
from . import parcels
from ._codec import Bytes, decode, encode
from ._failure import describe, end_process
from ._link import Link
from ._offers import Offers

T = TypeVar("T")
U = TypeVar("U")

_LEAVING = "the end of the script"
# How long the other ranks have to raise too, for an error to count as everyone's.
_SETTLE_SECONDS = 3.0
_FAREWELL_SECONDS = 1.0
# A chief that has not begun by then may be waiting for the asker in a collective.
_BEGIN_SECONDS = 10.0
# A rank that has not offered by then may be waiting for the others in a way that we cannot see.
_OFFER_SECONDS = 10.0


@final
class ProcessGroup:
    """With no links, the group of a process that runs alone."""

    def __init__(
        self, rank: int = 0, hosts: Sequence[str] = (LOOPBACK,), links: Sequence[Link] = ()
    ) -> None:
        self.rank = rank
        self.size = len(hosts)
        #: The address at which the others reach each rank.
        self.hosts = tuple(hosts)
        #: Signs the script's own values. None unless every rank has proved the job's secret.
        self.key: bytes | None = None
        #: The framework's collective, once `transport.connect` has been given it.
        self.all_to_all: Callable[[Bytes], Bytes] | None = None
        self._links = links
        self._inboxes: dict[Link, queue.SimpleQueue[Any]] = {k: queue.SimpleQueue() for k in links}
        self._alarms: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lookout: threading.Thread | None = None
        self._asides: dict[Link, queue.SimpleQueue[Any]] = {k: queue.SimpleQueue() for k in links}
        self._savers: dict[Link, queue.SimpleQueue[Any]] = {k: queue.SimpleQueue() for k in links}
        self._state = threading.RLock()
        self._calls = 0
        self._left = False
        self._uses: Counter[Hashable] = Counter()
        self._notices: dict[Hashable, Any] = {}
        self._askers: list[tuple[Link, tuple[int, Hashable, int]]] = []
        self._begun: Hashable = None
        self._offers = Offers(self.size, self._rule)
        self._offering = threading.Lock()
        self._rulings: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._raised: dict[int, str] = {}
        self._own_error: BaseException | None = None
        self._settled = threading.Event()
        self._ending = threading.Lock()
        #: Inside `together`, where every rank is known to make the same calls.
        self.is_together = False
        for link in links:
            link.listen(self._on_message, self._on_loss)

    def gather(self, value: T, call: str = "gather") -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        parts = self._exchange(call, encode(value), lambda parts: parts)
        return [value if rank == self.rank else decode(p) for rank, p in enumerate(parts)]

    def broadcast(self, value: T, call: str = "broadcast") -> T:
        """The chief's value, on every rank."""
        if self.size == 1:
            return value
        part = None if self.rank else encode(value)
        chiefs = self._exchange(call, part, lambda parts: parts[0])
        return decode(chiefs) if self.rank else value

    def reduce(self, value: T, combine: Callable[[list[T]], U], call: str) -> U:
        """Of every rank's value. Only the result is sent back, however many ranks there are."""
        if self.size == 1:
            return combine([value])
        result: U = self._exchange(call, value, combine)
        return result

    def gather_aside(self, value: T) -> list[T]:
        """Like `gather`, for the thread that writes checkpoints while the others go on."""
        if self.rank:
            self._links[0].send("aside", value)
            return list(self._savers[self._links[0]].get())
        found = [value, *(inbox.get() for inbox in self._savers.values())]
        for link in self._links:
            link.send("aside", found)
        return found

    def gather_object(self, value: T) -> list[T]:
        """For the script's own values, which need not be plain data."""
        if self.size == 1:
            return [value]
        found = self.gather(parcels.wrap(value, self.key))
        parcels.check(found[self.rank])
        return [
            value if rank == self.rank else parcels.unwrap(parcel, self.key)
            for rank, parcel in enumerate(found)
        ]

    def broadcast_object(self, value: T) -> T:
        """For the script's own values, which need not be plain data."""
        if self.size == 1:
            return value
        parcel = self.broadcast(() if self.rank else parcels.wrap(value, self.key))
        parcels.check(parcel)
        return parcels.unwrap(parcel, self.key) if self.rank else value

    def barrier(self, call: str = "barrier") -> None:
        self.reduce(None, any, call)

    def _exchange(self, call: str, part: Any, combine: Callable[[list[Any]], Any]) -> Any:
        if is_aside := threading.current_thread() is self._lookout:
            inboxes = self._asides
        else:
            inboxes = self._inboxes
            with self._state:
                self._calls += 1
                self._uses.clear()
                self._answer_askers()
                self._offers.decline_below(self._calls)
        if self.rank:
            self._links[0].send("part aside" if is_aside else "part", (self._calls, call, part))
            chiefs, stray, result = inboxes[self._links[0]].get()
        else:
            arrivals = [(call, part), *(inbox.get() for inbox in inboxes.values())]
            calls, parts = zip(*arrivals, strict=True)
            chiefs, stray = call, next((at for at in enumerate(calls) if at[1] != call), None)
            result = None if stray else combine(list(parts))
            if not is_aside:
                self._notices.clear()
            reply = encode(("reply aside" if is_aside else "reply", (chiefs, stray, result)))
            for link in self._links:
                link.send_encoded(reply)
        if stray:
            raise RuntimeError(
                f"The ranks are out of step: rank 0 is at {chiefs}, but rank {stray[0]} is at "
                f"{stray[1]}. Make the same calls on every rank, in the same order."
            )
        return result

    def raise_alarm(self) -> None:
        """Makes `await_alarm` return on every rank."""
        if self.rank:
            self._links[0].send("alarm", None)
        else:
            self._alarms.put(None)

    def await_alarm(self) -> None:
        """For one thread per rank. Its exchanges pass by the others', which may be stuck."""
        self._lookout = threading.current_thread()
        self._alarms.get()
        for link in () if self.rank else self._links:
            link.send("alarm", None)

    def all_make(self, topic: str) -> bool:
        """Offers to make a call together. True, on all, if that is every rank's next move.

        After a False, every offer gets False at once until the ranks' next exchange.
        """
        if self.size == 1:
            return True
        with self._offering:
            count = self._calls
            self._offer(count, topic)
            try:
                return self._rulings.get(timeout=_OFFER_SECONDS)
            except queue.Empty:
                self._offer(count, None)
                return self._rulings.get()

    def _offer(self, count: int, topic: str | None) -> None:
        if self.rank:
            self._links[0].send("offer", (count, topic))
        else:
            self._note_offer(0, count, topic)

    def _note_offer(self, rank: int, count: int, topic: str | None) -> None:
        with self._state:
            if topic is None:
                self._offers.withdraw(rank, count)
            else:
                self._offers.add(rank, count, topic)

    def _rule(self, rank: int, together: bool) -> None:
        if rank:
            self._links[rank - 1].send("ruling", together)
        else:
            self._rulings.put(together)

    def chief_does(self, topic: Hashable, work: Callable[[], T]) -> T | None:
        """The chief's result, once it has done the work. Unlike a barrier, any rank may skip this.

        None where the chief skipped it, or has not begun it in a while.
        """
        self._uses[topic] += 1
        key = self._calls, topic, self._uses[topic]
        if self.rank:
            self._links[0].send("ask", key)
            answer: T | None = self._inboxes[self._links[0]].get()
            return answer
        self._begun = key
        result = work()
        with self._state:
            if self._links:
                self._notices[key] = result
                self._answer_askers()
        return result

    def _answer_askers(self, overdue: Hashable = None) -> None:
        with self._state:
            for link, key in list(self._askers):
                skipped = key[0] < self._calls or key == overdue != self._begun
                if key in self._notices or skipped:
                    self._askers.remove((link, key))
                    link.send("answer", self._notices.get(key))

    def leave(self) -> None:
        """Waits for the others, since the frameworks take a rank that exits early for a failure."""
        if self._links and not self._left:
            try:
                self._exchange(_LEAVING, None, lambda _: setattr(self, "_left", True))
            except RuntimeError:
                time.sleep(2 * _SETTLE_SECONDS)  # The rank that is still at work reports this.
                self.abort(f"rank {self.rank} ended while the others were still at work")
            self._left = True

    def leave_chief_last(self) -> None:
        """Before an exit by force: the frameworks abort a rank that outlives the chief."""
        self.leave()
        for link in () if self.rank else self._links:
            link.wait_until_lost(_FAREWELL_SECONDS)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An error inside is the caller's to handle only if every rank has one.

        Otherwise the others may be waiting in a collective for good, and the job is ended.
        """
        if self.is_together or not self._links:
            yield
            return
        self.is_together = True
        try:
            yield
        except BaseException as error:
            self._own_error = error
            self._settled.clear()
            self._report(describe(self.rank, error))
            self._settled.wait()
            self._own_error = None
            raise
        finally:
            self.is_together = False

    def _report(self, cause: str) -> None:
        if self.rank:
            self._links[0].send("raised", cause)
        else:
            self._note_raised(0, cause)

    def _note_raised(self, rank: int, cause: str) -> None:
        with self._state:
            raised = self._raised
            raised[rank] = cause
            if len(raised) == 1:
                _later(_SETTLE_SECONDS, self._give_up, raised, cause)
            if len(raised) == self.size:
                self._raised = {}
                self._start_afresh()
                for link in self._links:
                    link.send("settled", None)
                self._settled.set()

    def _give_up(self, raised: dict[int, str], cause: str) -> None:
        if raised is self._raised:
            self.abort(cause)

    def _start_afresh(self) -> None:
        self._inboxes = {link: queue.SimpleQueue() for link in self._links}
        self._calls, self._uses, self._notices, self._askers = 0, Counter(), {}, []
        self._offers.start_afresh()

    def fail(self, error: BaseException) -> NoReturn:
        """Ends the job over an error that nothing caught."""
        # If this error only follows from another rank's, that one's cause is on its way.
        time.sleep(_FAREWELL_SECONDS / 4)
        self._own_error = error
        self.abort(describe(self.rank, error))

    def abort(self, cause: str, told_by: Link | None = None) -> NoReturn:
        self._ending.acquire()  # Never released: the first cause is the one that is told.
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for link in self._links:
            if link is not told_by:
                link.send_last(deadline, "abort", cause)
        ours = cause.startswith((f"rank {self.rank} raised", f"rank {self.rank} exited"))
        end_process(cause, self._own_error if ours else None)

    def _on_message(self, link: Link, message: tuple[str, Any]) -> None:
        kind, content = message
        if kind in ("reply", "reply aside", "answer"):
            if kind != "answer" and content[:2] == (_LEAVING, None):
                self._left = True  # Before the chief's connection closes.
            (self._asides if kind == "reply aside" else self._inboxes)[link].put(content)
        elif kind == "part aside":
            self._asides[link].put(content[1:])
        elif kind == "alarm":
            self._alarms.put(None)
        elif kind == "part":
            with self._state:
                self._offers.decline_below(content[0])
            self._inboxes[link].put(content[1:])
        elif kind == "aside":
            self._savers[link].put(content)
        elif kind == "offer":
            self._note_offer(link.peer, *content)
        elif kind == "ruling":
            self._rulings.put(content)
        elif kind == "ask":
            with self._state:
                self._askers.append((link, content))
                self._answer_askers()
            _later(_BEGIN_SECONDS, self._answer_askers, content)
        elif kind == "raised":
            self._note_raised(link.peer, content)
        elif kind == "settled":
            self._start_afresh()
            self._settled.set()
        else:
            self.abort(content, told_by=link)

    def _on_loss(self, link: Link, cause: str) -> None:
        if not self._left:
            self.abort(cause, told_by=link)


def _later(seconds: float, action: Callable[..., None], *arguments: Any) -> None:
    timer = threading.Timer(seconds, action, arguments)
    timer.daemon = True
    timer.start()
