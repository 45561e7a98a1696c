"""Validation, logging, patching and process state. It depends on no other package of mx_rec."""
