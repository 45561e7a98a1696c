"""Background threads that overlap the production of blocks with file I/O."""

import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Callable, Iterable, Iterator, List, Optional, TypeVar

_Item = TypeVar("_Item")
_idle_executors: List[ThreadPoolExecutor] = []
os.register_at_fork(after_in_child=_idle_executors.clear)


def run_in_background(function: Callable[[], _Item]) -> "Future[_Item]":
    """Calls `function` on the most recently used idle thread.

    A thread pool would rotate through its threads, and each thread retains a malloc arena.
    """
    try:
        executor = _idle_executors.pop()
    except IndexError:
        executor = ThreadPoolExecutor(1, "mx_rec-checkpoint")

    def run_and_release_executor() -> _Item:
        try:
            return function()
        finally:
            _idle_executors.append(executor)

    try:
        return executor.submit(run_and_release_executor)
    except RuntimeError:  # executors accept no work during interpreter shutdown
        future: Future[_Item] = Future()
        future.set_result(function())
        return future


class PrefetchIterator(Iterator[_Item]):
    """An iterator that produces each item on another thread while the caller processes the previous one.

    No item may be None. As a context manager, it waits on exit for the item in progress. It is not a generator,
    because the garbage collector might close a generator on the thread that it has to wait for.
    """

    def __init__(self, items: Iterable[_Item]) -> None:
        self._items = iter(items)
        self._next_item: Optional[Future[Optional[_Item]]] = None

    def _prefetch_item(self) -> "Future[Optional[_Item]]":
        items = self._items
        return run_in_background(lambda: next(items, None))

    def __next__(self) -> _Item:
        if self._next_item is None:
            self._next_item = self._prefetch_item()
        item = self._next_item.result()
        if item is None:
            raise StopIteration
        self._next_item = self._prefetch_item()
        return item

    def __enter__(self) -> "PrefetchIterator[_Item]":
        return self

    def __exit__(self, *_: object) -> None:
        if self._next_item is not None:
            wait([self._next_item])
