"""The state file, in which TensorFlow lists a directory's checkpoints as a CheckpointState in protobuf text format."""

import os
import re
from typing import Dict, List, NamedTuple, Optional

from mx_rec.checkpoint import files
from mx_rec.checkpoint.paths import CheckpointPath
from mx_rec.common.log import logger

DEFAULT_STATE_FILE = "checkpoint"

_SPACE = rb"(?:\s|#[^\n]*(?:\n|\Z))*"
_STRING = rb"""(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')"""
_SCALAR = rb"(?:(?:%b%b)+|[-+.\w]+(?![-+.\w])%b)" % (_STRING, _SPACE, _SPACE)
_LIST = rb"\[%b(?:%b(?:,%b%b)*)?\]%b" % (_SPACE, _SCALAR, _SPACE, _SCALAR, _SPACE)
_FIELD = re.compile(rb"(\w+)%b:%b(%b|%b)(?:[,;]%b)?" % (_SPACE, _SPACE, _SCALAR, _LIST, _SPACE))
_VALUE_TOKEN = re.compile(rb"#[^\n]*|,|%b" % _STRING)
_ESCAPE = re.compile(rb"\\(?:([0-3][0-7]{2}|[0-7]{1,2})|x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{4})|(.))")
_CONTROL_CHARACTERS = {b"a": b"\a", b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t", b"v": b"\v"}


class CheckpointState(NamedTuple):
    latest_prefix: str
    all_prefixes: List[str]


def _decode_escape(match: "re.Match[bytes]") -> bytes:
    octal, hexadecimal, code_point, character = match.groups()
    if octal is not None:
        return bytes([int(octal, 8)])
    if hexadecimal is not None:
        return bytes([int(hexadecimal, 16)])
    if code_point is not None:
        return chr(int(code_point, 16)).encode()
    return _CONTROL_CHARACTERS.get(character, character)


def _parse_strings(value: bytes) -> List[str]:
    """Returns the non-empty strings in a field's value. Literals without a comma between them are concatenated."""
    strings = [b""]
    for token in _VALUE_TOKEN.findall(value):
        if token == b",":
            strings.append(b"")
        elif not token.startswith(b"#"):
            strings[-1] += _ESCAPE.sub(_decode_escape, token[1:-1])
    return [string.decode() for string in strings if string]


def _parse_fields(text: bytes) -> Dict[bytes, List[str]]:
    """Returns the string values of each field. Raises ValueError for invalid syntax."""
    fields: Dict[bytes, List[str]] = {}
    leading_space = re.match(_SPACE, text)
    offset = 0 if leading_space is None else leading_space.end()
    while offset < len(text):
        match = _FIELD.match(text, offset)
        if match is None:
            raise ValueError(f"invalid syntax at byte {offset}")
        fields.setdefault(match[1], []).extend(_parse_strings(match[2]))
        offset = match.end()
    return fields


def read_state(directory: str, state_file: str = DEFAULT_STATE_FILE) -> Optional[CheckpointState]:
    """Returns the prefixes in a state file, resolved against `directory`.

    The result is None if the file is missing, is unreadable or names no latest checkpoint.
    """
    path = os.path.join(directory, state_file)
    try:
        if not files.exists(path):
            return None
        with files.open_file(path, "rb") as file:
            fields = _parse_fields(file.read())
    except (OSError, ValueError) as error:
        logger.warning("ignoring the state file %s: %s", path, error)
        return None
    latest_prefixes = fields.get(b"model_checkpoint_path")
    if not latest_prefixes:
        return None

    def resolve_prefix(prefix: str) -> str:
        return prefix if "://" in prefix else os.path.join(directory, prefix)

    all_prefixes = [resolve_prefix(prefix) for prefix in fields.get(b"all_model_checkpoint_paths", [])]
    return relocate_state(CheckpointState(resolve_prefix(latest_prefixes[-1]), all_prefixes), directory)


def relocate_state(state: CheckpointState, directory: str) -> CheckpointState:
    """Returns `state` with its prefixes in `directory`, if they name the directory that it was copied or moved from."""
    source_directory, name = os.path.split(state.latest_prefix)
    if files.is_same_path(source_directory, directory) or not CheckpointPath(directory, name).exists():
        return state

    def relocate_prefix(prefix: str) -> str:
        if files.is_same_path(os.path.dirname(prefix), source_directory):
            return os.path.join(directory, os.path.basename(prefix))
        return prefix

    return CheckpointState(os.path.join(directory, name), [relocate_prefix(prefix) for prefix in state.all_prefixes])
