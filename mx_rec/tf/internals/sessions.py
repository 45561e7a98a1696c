"""The private parts of `tf.Session`: the arguments of a run, and runs that bypass the interceptors."""

from typing import Any, Callable, Dict, FrozenSet, List, Optional, Sequence, Tuple

import numpy as np

from mx_rec.tf.types import Operation, Session, Tensor, Variable, tf

# isort: split
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.python.client.session import BaseSession, tf_session

SessionCallable = Any  # the result of `BaseSession._make_callable_from_options`
NativeOutput = Any  # the C API's TF_Output
NativeOperation = Any  # the C API's TF_Operation
NativeFeeds = Dict[NativeOutput, np.ndarray]
# Takes the tensors to fetch, the ops to run, and the values of placeholder ops.
DirectRunner = Callable[[Sequence[Tensor], Sequence[Operation], Dict[Operation, np.ndarray]], List[np.ndarray]]

_get_op_name = tf_session.TF_OperationName
_run_without_patches = BaseSession._call_tf_sessionrun


def get_run_op_names(fetches: Sequence[NativeOutput], targets: Sequence[NativeOperation]) -> Tuple[str, ...]:
    """Returns the names of the ops that a run fetches or targets."""
    return (*[_get_op_name(fetch.oper) for fetch in fetches], *map(_get_op_name, targets))


def get_fed_names(feeds: NativeFeeds) -> FrozenSet[str]:
    """Returns the names of the tensors that a run feeds."""
    return frozenset([f"{_get_op_name(output.oper)}:{output.index}" for output in feeds])


def convert_feeds(feeds: Dict[Tensor, np.ndarray]) -> NativeFeeds:
    return {tensor._as_tf_output(): value for tensor, value in feeds.items()}


def convert_targets(ops: Sequence[Operation]) -> List[NativeOperation]:
    return [op._c_op for op in ops]


def get_callable_op_names(options: CallableOptions) -> Tuple[str, ...]:
    """Returns the names of the ops that a callable with these `options` fetches or targets."""
    return tuple(name.partition(":")[0] for name in (*options.fetch, *options.target))


def get_callable_session(session_callable: SessionCallable) -> Session:
    return session_callable._session


def get_run_timeout(session: Session, options: Optional[tf.RunOptions]) -> float:
    """Returns the timeout of a run in seconds. It is not positive if the run has none."""
    milliseconds = getattr(options, "timeout_in_ms", 0) or getattr(session._config, "operation_timeout_in_ms", 0)
    return milliseconds / 1000


def extend_session_graph(session: Session) -> None:
    """Makes the ops that were added to the session's graph since its last run available to it."""
    session._extend_graph()


def is_session_open(session: Optional[Session]) -> bool:
    return session is not None and not session._closed


def create_direct_runner(session: Session) -> DirectRunner:
    """Returns a `run(tensors, ops, feeds)` for the ops that exist now.

    It bypasses the interceptors and does not keep the session alive. It executes on its caller's thread where it can,
    so it need not wait for the threads that run the model.
    """
    extend_session_graph(session)
    session_handle = session._session
    serialized_options = tf.RunOptions(inter_op_thread_pool=-1).SerializeToString()

    def run_directly(
        tensors: Sequence[Tensor], ops: Sequence[Operation], feeds: Dict[Operation, np.ndarray]
    ) -> List[np.ndarray]:
        inputs = {op.outputs[0]._as_tf_output(): value for op, value in feeds.items()}
        outputs = [tensor._as_tf_output() for tensor in tensors]
        options = tf_session.TF_NewBufferFromString(serialized_options)
        try:
            targets = convert_targets(ops)
            return list(tf_session.TF_SessionRun_wrapper(session_handle, options, inputs, outputs, targets, None))
        finally:
            tf_session.TF_DeleteBuffer(options)

    return run_directly


def read_variables(session: Session, variables: Sequence[Variable]) -> List[np.ndarray]:
    """Returns copies of the variables' values, without adding ops to the graph."""
    outputs = [variable._as_graph_element()._as_tf_output() for variable in variables]
    values = _run_without_patches(session, None, {}, outputs, [], None) if outputs else []
    return [np.array(value) for value in values]  # a fetched array may share the variable's buffer


def write_variables(session: Session, assignments: Sequence[Tuple[Variable, np.ndarray]]) -> None:
    """Assigns each (variable, value) by feeding the variable's initializer, without adding ops to the graph."""
    while assignments:
        feeds: Dict[Tensor, np.ndarray] = {}
        initializers = []
        deferred_assignments = []  # variables may share the tensor of their initial value
        for variable, value in assignments:
            initial_value = variable.initializer.inputs[1]
            if initial_value in feeds:
                deferred_assignments.append((variable, value))
            else:
                feeds[initial_value] = np.asarray(value)
                initializers.append(variable.initializer)
        _run_without_patches(session, None, convert_feeds(feeds), [], convert_targets(initializers), None)
        assignments = deferred_assignments
