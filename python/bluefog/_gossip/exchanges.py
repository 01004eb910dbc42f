"""Runs an *exchange*: starts one operation for each bucket, and waits for them all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from bluefog import _native
from bluefog._gossip.buckets import Bucket, Buckets, storing
from bluefog._gossip.routing import Route

#: Completes an exchange that runs in the background.
Finish = Callable[[], None]
#: An operation, after one of its views and before its name.
Call = tuple[_native.View, _native.Operation, str | None]


class Started(NamedTuple):
    """A call that runs in the background."""

    has_ended: Callable[[], bool]
    finish: Finish


@contextmanager
def interruptible(operations: Sequence[_native.Pending]) -> Iterator[None]:
    """Ctrl-C in the block ends the operations. After any other error they run on, for the peers."""
    try:
        yield
    except KeyboardInterrupt:
        for operation in operations:
            operation.abandon()
        raise


def wait_for_all(operations: Sequence[_native.Pending]) -> None:
    with interruptible(operations):
        for operation in operations:
            operation.wait()


class Exchanges:
    """The exchanges of one `Gossip`, one after another.

    On a GPU the framework's stream waits for an exchange, while the program goes on. The program
    waits for it only before the next step's first exchange, so it is at most a step ahead. A
    failure is raised after that next step, so that all ranks make the same calls.
    """

    def __init__(self, job: _native.Job) -> None:
        self._job = job
        #: The operations that a GPU has yet to finish, of this step and of earlier ones.
        self._running: list[_native.Pending] = []
        self._earlier: list[_native.Pending] = []
        self._failure: Exception | None = None
        #: Set when such an operation fails. Its result was this rank's own tensor, but its peer may
        #: have got the true one. Whoever must start afresh because of that clears this.
        self.has_failed = False

    def settle(self) -> None:
        """Wait for the operations of earlier steps."""
        earlier, self._earlier = self._earlier, []
        try:
            wait_for_all(earlier)
        except (RuntimeError, TimeoutError, ValueError) as error:
            error.args = (f"in an earlier step, {error}",)
            self._failure, self.has_failed = self._failure or error, True

    def start(
        self, buckets: Buckets, operation: Callable[[Bucket], _native.Operation], is_awaited: bool
    ) -> list[_native.Pending]:
        """Every bucket makes its call even if one is refused, so that the next exchange matches.
        `is_awaited` promises that `wait_for` follows before the program goes on."""
        self.settle()
        started, refusals = [], []
        for bucket in buckets:
            bucket.load()
            try:
                started.append(self._job.start(operation(bucket), bucket.name, is_awaited))
            except ValueError as refusal:
                refusals.append(refusal)
        if refusals:
            raise refusals[0]
        return started

    def finish(
        self,
        buckets: Buckets,
        operations: Sequence[_native.Pending],
        use: Callable[[Bucket], None] = lambda _: None,
    ) -> None:
        """Wait for the operations, and call `use` on each bucket as soon as its result is ready."""
        with interruptible(operations):
            for bucket, operation in zip(buckets, operations, strict=True):
                self.wait_for(bucket.view, operation)
                use(bucket)

    def one_by_one(
        self,
        buckets: Buckets,
        operations: Sequence[_native.Pending],
        use: Callable[[Bucket], None] = lambda _: None,
    ) -> list[tuple[Bucket, Finish]]:
        """As `finish`, for buckets that are finished and stored at different times."""

        def finish(bucket: Bucket, operation: _native.Pending) -> None:
            self._finish_one(bucket.view, operation)
            use(bucket)
            bucket.store()

        return [(b, partial(finish, b, it)) for b, it in zip(buckets, operations, strict=True)]

    def wait_for(self, view: _native.View, operation: _native.Pending) -> None:
        """Afterwards the framework's work sees the result. `view` is one of the operation's."""
        if view.device and operation.hand_over(view.device):
            self._running.append(operation)
        else:
            operation.wait()

    def start_call(self, call: Call) -> Started:
        """Start an operation in the background."""
        view, operation, name = call
        pending = self._job.start(operation, name)
        return Started(pending.poll, partial(self._finish_one, view, pending))

    def _finish_one(self, view: _native.View, operation: _native.Pending) -> None:
        with interruptible([operation]):
            self.wait_for(view, operation)

    def run_calls(self, calls: Sequence[Call]) -> None:
        """Start operations, and wait for them."""
        operations = [self._job.start(operation, name, True) for _, operation, name in calls]
        with interruptible(operations):
            for (view, *_), operation in zip(calls, operations, strict=True):
                self.wait_for(view, operation)

    def complete(self, view: _native.View, coding: _native.Operation | None) -> None:
        """Takes what a `Codec` returns: it does the host's work at once, and returns a GPU's."""
        if coding:
            self.run_calls([(view, coding, None)])

    def run(self, buckets: Buckets, route: Route) -> None:
        """Overwrite the tensors with the result of `route`."""
        operations = self.start(buckets, lambda bucket: route((bucket.view, None)), True)
        with storing() as written:
            self.finish(buckets, operations, written.append)

    def start_early(self, buckets: Buckets, route: Route) -> Finish:
        """As `run`, in the background. The buckets must be staged, so the program may go on using
        the tensors. If it changes one from x0 to x meanwhile, the result is W x0 + (x - x0)."""
        operations = self.start(
            buckets, lambda bucket: route((bucket.view, bucket.spare()[1])), False
        )
        mixed: list[Bucket] = []

        def add_changes(bucket: Bucket) -> None:
            bucket.adapter.add(bucket.dense, bucket.tensors, -1)
            bucket.adapter.add(bucket.spare()[0], bucket.dense, -1)
            mixed.append(bucket)

        def finish() -> None:
            try:
                self.finish(buckets, operations, add_changes)
            finally:
                # Copy only at the end, since two tensors may share their memory.
                for bucket in mixed:
                    bucket.adapter.copy(bucket.tensors, bucket.spare()[0])

        return finish

    def raise_failure(self, wait: bool = False) -> None:
        """End the step, and raise the error of an earlier one. With `wait`, also of this one."""
        self._earlier, self._running = self._earlier + self._running, []
        if wait:
            self.settle()
        failure, self._failure = self._failure, None
        if failure:
            raise failure
