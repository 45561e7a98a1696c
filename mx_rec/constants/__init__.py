"""Ascend mx_rec's import paths for constants. This package only re-exports."""

from mx_rec.constants.constants import ASCEND_TIMESTAMP

__all__ = ["ASCEND_TIMESTAMP"]
