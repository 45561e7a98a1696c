"""A Python that starts with TensorFlow imported, which otherwise takes most of the time of most tests.

`warm_python.py SOCKET_DESCRIPTOR` is a fork server. `warm_python.py ADDRESS ARGUMENTS...` is a client that replaces
`python ARGUMENTS...`: the server forks a worker that takes over the client's file descriptors, environment and signals,
and the client exits with the worker's status.
"""

import array
import contextlib
import os
import pickle
import signal
import socket
import sys


def _run_client(address, arguments):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(address)
    descriptors = [0, 1, 2]
    if "PMI_FD" in os.environ:  # the connection to MPICH's launcher
        descriptors.append(int(os.environ["PMI_FD"]))
    request = pickle.dumps((arguments, dict(os.environ), os.getcwd(), os.sched_getaffinity(0)))
    connection.sendmsg([request], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))])
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda signal_number, _: connection.send(bytes([signal_number])))
    status = int(connection.recv(16))
    if os.WIFSIGNALED(status):
        with contextlib.suppress(OSError):
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        os.kill(os.getpid(), os.WTERMSIG(status))
    sys.exit(os.WEXITSTATUS(status))


def _supervise_worker(connection, worker_id):
    def forward_signals():
        with contextlib.suppress(OSError):
            for message in iter(lambda: connection.recv(1), b""):
                os.killpg(worker_id, message[0])
        with contextlib.suppress(OSError):
            os.killpg(worker_id, signal.SIGKILL)

    threading.Thread(target=forward_signals, daemon=True).start()
    with contextlib.suppress(OSError):
        connection.send(str(os.waitpid(worker_id, 0)[1]).encode())
    os._exit(0)


def _fork_worker(listener):
    """Serves requests until standard input closes. It returns only in a new worker, with the client's arguments."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener.setblocking(False)
    while True:
        if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
            os._exit(0)
        try:
            connection = listener.accept()[0]
        except BlockingIOError:  # the other server has accepted it
            continue
        if not os.fork():
            break
        connection.close()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, [(_, _, descriptor_bytes)], _, _ = connection.recvmsg(1 << 20, socket.CMSG_SPACE(16))
    arguments, environment, directory, cores = pickle.loads(request)
    descriptors = array.array("i", descriptor_bytes)
    worker_id = os.fork()
    if worker_id:
        _supervise_worker(connection, worker_id)
    connection.close()
    os.setsid()
    for target in range(3):
        os.dup2(descriptors[target], target)
    os.environ.clear()
    os.environ.update({**environment, "PMI_FD": str(descriptors[3])} if descriptors[3:] else environment)
    os.chdir(directory)
    os.sched_setaffinity(0, cores)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    numpy.random.seed()
    return arguments


def _run_program(arguments):
    option = arguments.pop(0) if arguments[0] in ("-c", "-m") else None
    sys.path[0] = "" if option else os.path.dirname(os.path.abspath(arguments[0]))
    sys.argv = arguments
    if option == "-c":
        exec(arguments[0], {"__name__": "__main__"})
    elif option == "-m":
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__" and sys.argv[2:]:
    _run_client(sys.argv[1], sys.argv[2:])
elif __name__ == "__main__":
    import gc
    import runpy
    import select
    import threading

    with socket.socket(fileno=int(sys.argv[1])) as server_socket:
        # The imports take seconds, and many runs start no process, so they wait for the first request.
        if sys.stdin in select.select([server_socket, sys.stdin], [], [])[0]:
            sys.exit()
        gc.disable()  # the imports allocate much and free little
        import numba.core.registry
        import numpy
        import tensorflow.compat.v1 as tf

        assert tf.Session  # which makes TensorFlow 1.15 load
        sys.dont_write_bytecode = False
        numba.core.registry.cpu_target.target_context.refresh()  # as loading the first kernel would
        gc.freeze()
        gc.enable()
        worker_arguments = _fork_worker(server_socket)
    _run_program(worker_arguments)
