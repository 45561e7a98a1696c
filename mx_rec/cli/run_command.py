"""`mxrec run`: runs a script that was written for Ascend hardware, as `python` would.

TensorFlow reads TF_USE_LEGACY_KERAS when it is imported, so this module imports it only after the script's analysis.
"""

import argparse
import importlib.util
import logging
import os
import re
import runpy
import sys
from typing import List, Tuple

from mx_rec.common.log import configure_logging, logger
from mx_rec.common.process import process_settings
from mx_rec.compat import script_analysis, shims
from mx_rec.distributed.launcher import get_node_group, get_rank_id, get_rank_size, get_world


def add_command(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Adds the `run` command to `subparsers`."""
    description = "Runs a script with shims for npu_bridge, npu_device and rec_sdk_common, in graph mode."
    parser = subparsers.add_parser("run", help="run a script for Ascend hardware", description=description)
    parser.add_argument("--eager", action="store_true", help="do not disable TensorFlow's eager execution")
    parser.add_argument(
        "--tf-api",
        choices=["auto", "1", "2"],
        default="auto",
        help="the API that `import tensorflow` gives the script on TensorFlow 2 (default: detected from its source)",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the script is the name of a module")
    parser.add_argument("script", nargs=argparse.PARSER, help="a Python file, and its arguments")
    parser.set_defaults(execute=_execute_command, exit_with_usage=parser.error)


def _set_rank_variables() -> None:
    """Sets Open MPI's and Ascend's environment variables, which scripts read under any launcher."""
    world = get_world()
    node = get_node_group()
    os.environ.update(
        OMPI_COMM_WORLD_RANK=str(world.rank),
        OMPI_COMM_WORLD_SIZE=str(world.size),
        OMPI_COMM_WORLD_LOCAL_RANK=str(node.rank),
        OMPI_COMM_WORLD_LOCAL_SIZE=str(node.size),
        RANK_ID=str(world.rank),
        RANK_SIZE=str(world.size),
        ASCEND_DEVICE_ID=str(node.rank),
    )


def _locate_program(script: str, is_module: bool, search_path: List[str]) -> Tuple[List[str], str]:
    """Returns the files that run first, and the directory that contains the program."""
    if not is_module:
        return [os.path.join(script, "__main__.py") if os.path.isdir(script) else script], search_path[0]
    paths = script_analysis.find_module_files(f"{script}.__main__", search_path)
    is_package = paths and os.path.basename(paths[0]) == "__init__.py"
    return paths, os.path.realpath(os.path.dirname(paths[0]) if is_package else search_path[0])


def _log_message(level: int, message: str) -> None:
    configure_logging(get_rank_id(), get_rank_size())
    logger.log(level, message)


def _set_up_tensorflow(arguments: argparse.Namespace, search_path: List[str]) -> None:
    """Imports TensorFlow with the API and the Keras version that the script needs."""
    entry_paths, program_directory = _locate_program(arguments.script[0], arguments.is_module, search_path)
    requirements = script_analysis.find_requirements(entry_paths, program_directory, search_path)
    is_tf1_detected = arguments.tf_api == "auto" and not arguments.eager and requirements.tf1_api is not None
    uses_tf1_api = arguments.tf_api == "1" or is_tf1_detected
    if (uses_tf1_api or requirements.legacy_keras) and importlib.util.find_spec("tf_keras"):
        os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")

    from mx_rec.compat import tf1_api
    from mx_rec.tf.internals.version import IS_TF1
    from mx_rec.tf.types import tf

    _set_rank_variables()
    if IS_TF1:
        return
    if uses_tf1_api:
        tf1_api.enable_tf1_api(program_directory)
    if not arguments.eager:
        tf.disable_eager_execution()
    if is_tf1_detected and get_rank_id() == 0:
        message = f"`import tensorflow` gives the TensorFlow 1 API, because of {requirements.tf1_api}"
        _log_message(logging.INFO, message)
    if requirements.legacy_keras and not tf1_api.has_layers():
        message = f"the script uses {requirements.legacy_keras}, and {tf1_api.MISSING_TF_KERAS_MESSAGE}"
        _log_message(logging.WARNING, message)


def _suggest_tf1_api(error: BaseException) -> None:
    from mx_rec.tf.types import tf

    match = re.match(r"module 'tensorflow' has no attribute '(\w+)'", str(error))
    if isinstance(error, AttributeError) and match and hasattr(tf, match[1]):
        message = f"tf.{match[1]} belongs to the TensorFlow 1 API; select it with `mxrec run --tf-api 1`"
        _log_message(logging.ERROR, message)


def _abort_job_at_exit(error: BaseException) -> None:
    """Makes a failed rank abort the job, because the other ranks may be blocked in an MPI call of the script."""
    from mpi4py.run import set_abort_status

    from mx_rec.checkpoint.preemption import TERMINATED_EXIT_STATUS

    set_abort_status(error)
    if isinstance(error, SystemExit) and error.code not in (None, 0, TERMINATED_EXIT_STATUS):
        sys.last_value = error  # as for an uncaught exception, after which this rank waits for no other


def _execute_command(arguments: argparse.Namespace) -> int:
    script = arguments.script[0]
    if not (arguments.is_module or os.path.exists(script)):
        arguments.exit_with_usage(f"there is no script {script!r}")
    if arguments.eager and arguments.tf_api == "1":
        arguments.exit_with_usage("--tf-api 1 turns eager execution off, so it cannot be combined with --eager")
    process_settings.is_compat_mode = True
    script_directory = os.getcwd() if arguments.is_module else os.path.dirname(os.path.realpath(script))
    _set_up_tensorflow(arguments, [script_directory, *sys.path[1:]])
    sys.argv = list(arguments.script)
    sys.path[0] = script_directory
    shims.add_to_sys_path()
    try:
        if arguments.is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except BaseException as error:
        _suggest_tf1_api(error)
        if get_rank_size() > 1:
            _abort_job_at_exit(error)
        raise
    return 0
