"""The single wrapper of a session's runs, callables and close. It calls the registered interceptors and listeners."""

import enum
from typing import Any, Callable, Dict, FrozenSet, List, Optional, Sequence, Tuple

import numpy as np

from mx_rec.tf.internals import sessions
from mx_rec.tf.internals.sessions import CallableOptions, NativeFeeds, NativeOperation, NativeOutput, SessionCallable
from mx_rec.tf.types import Graph, Operation, Session, Tensor

RunResult = Any  # the fetched values, in the form that the wrapped method returns
RunInterceptor = Callable[["SessionRun"], RunResult]
CallableListener = Callable[[Session, Tuple[str, ...], FrozenSet[str]], None]


class RunStage(enum.IntEnum):
    """The position of an interceptor in the chain. A lower stage is further out, and runs first."""

    REPETITION = enum.auto()  # repeats the run, for `set_iteration_per_loop`
    GROUPING = enum.auto()  # feeds empty plans to the lookups of a group that the run does not need
    TABLE_CHECKS = enum.auto()  # resets initialized tables, and rejects runs that would misuse one
    ORDERING = enum.auto()  # adds the ops that order lookups and updates
    DENSE_SYNC = enum.auto()  # makes dense variables equal on all ranks
    DEADLINES = enum.auto()  # aborts the collectives of a cancelled run
    END_OF_DATA = enum.auto()  # tells the iterators which collectives the run has, and ends them at their limit
    DEVICE_CACHE = enum.auto()  # pins the cache entries that the run uses


# The feeds and targets of a callable are fixed, so it skips the stages that change or repeat them.
_CALLABLE_STAGES = frozenset([RunStage.TABLE_CHECKS, RunStage.DEADLINES, RunStage.END_OF_DATA, RunStage.DEVICE_CACHE])


class _Registry:
    """The interceptors and listeners of the process. The chains are replaced, never changed, so runs need no lock."""

    def __init__(self) -> None:
        self.interceptors: Dict[RunInterceptor, RunStage] = {}
        self.run_chain: Tuple[RunInterceptor, ...] = ()
        self.callable_chain: Tuple[RunInterceptor, ...] = ()
        self.callable_listeners: List[CallableListener] = []
        self.before_close_listeners: List[Callable[[Session], None]] = []
        self.after_close_listeners: List[Callable[[], None]] = []


_registry = _Registry()


def add_run_interceptor(stage: RunStage, interceptor: RunInterceptor) -> None:
    """Routes all later runs through `interceptor`. Adding it again has no effect.

    Args:
        stage: Its position in the chain.
        interceptor: Takes a `SessionRun`, and returns the result of its `proceed()`.
    """
    if interceptor in _registry.interceptors:
        return
    stages = _registry.interceptors
    stages[interceptor] = stage
    chain = tuple(sorted(stages, key=stages.__getitem__))
    _registry.run_chain = chain
    _registry.callable_chain = tuple(function for function in chain if stages[function] in _CALLABLE_STAGES)


def add_callable_listener(listener: CallableListener) -> None:
    """Calls `listener(session, op_names, fed_names)` before a callable is created from options, as Keras 2 does."""
    if listener not in _registry.callable_listeners:
        _registry.callable_listeners.append(listener)


def add_close_listener(
    before: Optional[Callable[[Session], None]] = None, after: Optional[Callable[[], None]] = None
) -> None:
    """Adds listeners for the close of any session. Adding one again has no effect.

    Args:
        before: Called with the session, before the listeners that were added earlier. If it raises, those still run
            and the session is still closed.
        after: Called once the session has closed without an error, after the listeners that were added earlier.
    """
    if before is not None and before not in _registry.before_close_listeners:
        _registry.before_close_listeners.append(before)
    if after is not None and after not in _registry.after_close_listeners:
        _registry.after_close_listeners.append(after)


class SessionRun:
    """One run of a session, as it passes through the interceptors.

    Attributes:
        session: The session that runs.
        graph: The session's graph.
        op_names: The names of the ops that the run fetches or targets.
    """

    __slots__ = (
        "_chain",
        "_execute",
        "_fed_names",
        "_feeds",
        "_fetches",
        "_metadata",
        "_next_index",
        "_options",
        "_targets",
        "graph",
        "op_names",
        "session",
    )

    def __init__(
        self,
        chain: Tuple[RunInterceptor, ...],
        op_names: Tuple[str, ...],
        execute: Callable[..., RunResult],
        session: Session,
        options: object,
        feeds: NativeFeeds,
        fetches: Sequence[NativeOutput],
        targets: Sequence[NativeOperation],
        metadata: object,
    ) -> None:
        """Creates a run that calls `chain`, and then `execute` with the arguments from `session` on."""
        self.session = session
        self.graph: Graph = session.graph
        self.op_names = op_names
        self._chain = chain
        self._next_index = 0
        self._execute = execute
        self._options = options
        self._feeds = feeds
        self._fed_names: Optional[FrozenSet[str]] = None
        self._fetches = fetches
        self._targets = targets
        self._metadata = metadata

    @property
    def fed_names(self) -> FrozenSet[str]:
        """The names of the fed tensors. They are computed on first use."""
        if self._fed_names is None:
            self._fed_names = sessions.get_fed_names(self._feeds)
        return self._fed_names

    def extend(self, feeds: Dict[Tensor, np.ndarray], ops: Sequence[Operation] = ()) -> None:
        """Adds feeds and target ops. The later interceptors see them in `fed_names` and `op_names`."""
        if feeds:
            self._feeds = {**self._feeds, **sessions.convert_feeds(feeds)}
            if self._fed_names is not None:
                self._fed_names = self._fed_names.union([tensor.name for tensor in feeds])
        if ops:
            sessions.extend_session_graph(self.session)
            self._targets = [*self._targets, *sessions.convert_targets(ops)]
            self.op_names = (*self.op_names, *[op.name for op in ops])

    def proceed(self) -> RunResult:
        """Calls the next interceptor, or after the last one executes the run. Each interceptor calls it once."""
        index = self._next_index
        if index == len(self._chain):
            return self._execute(self.session, self._options, self._feeds, self._fetches, self._targets, self._metadata)
        self._next_index = index + 1
        return self._chain[index](self)

    def proceed_repeatedly(self, count: int) -> RunResult:
        """Executes the rest of the chain `count` times. Only the last run fills the metadata and returns its result."""
        for _ in range(count - 1):
            SessionRun(
                self._chain[self._next_index :],
                self.op_names,
                self._execute,
                self.session,
                self._options,
                self._feeds,
                self._fetches,
                self._targets,
                None,
            ).proceed()
        return self.proceed()


def dispatch_run(
    original: Callable[..., RunResult],
    session: Session,
    options: object,
    feeds: NativeFeeds,
    fetches: Sequence[NativeOutput],
    targets: Sequence[NativeOperation],
    metadata: object,
) -> RunResult:
    """Wraps `BaseSession._call_tf_sessionrun`."""
    op_names = sessions.get_run_op_names(fetches, targets)
    run = SessionRun(_registry.run_chain, op_names, original, session, options, feeds, fetches, targets, metadata)
    return run.proceed()


def make_callable(
    original: Callable[..., SessionCallable], session: Session, options: CallableOptions
) -> SessionCallable:
    """Wraps `BaseSession._make_callable_from_options`, and stores the callable's op names on it."""
    op_names = sessions.get_callable_op_names(options)
    for listener in _registry.callable_listeners:
        sessions.extend_session_graph(session)
        listener(session, op_names, frozenset(options.feed))
    session_callable = original(session, options)
    session_callable._mx_rec_op_names = op_names
    return session_callable


def dispatch_callable(
    original: Callable[..., RunResult], session_callable: SessionCallable, *args: Any, **kwargs: Any
) -> RunResult:
    """Wraps the `__call__` of a callable that was created from options."""

    def execute_callable(*run_arguments: object) -> RunResult:
        return original(session_callable, *args, **kwargs)

    op_names = getattr(session_callable, "_mx_rec_op_names", ())  # a callable from before `init` accesses no table
    session = sessions.get_callable_session(session_callable)
    return SessionRun(_registry.callable_chain, op_names, execute_callable, session, None, {}, (), (), None).proceed()


def _close_after_listeners(close: Callable[[Session], None], session: Session, listener_count: int) -> None:
    """Calls the first `listener_count` listeners in reverse order and then `close`, even if some of them raise."""
    if not listener_count:
        close(session)
        return
    try:
        _registry.before_close_listeners[listener_count - 1](session)
    finally:
        _close_after_listeners(close, session, listener_count - 1)


def close_session(original: Callable[[Session], None], session: Session) -> None:
    """Wraps `BaseSession.close`."""
    _close_after_listeners(original, session, len(_registry.before_close_listeners))
    for listener in _registry.after_close_listeners:
        listener()
