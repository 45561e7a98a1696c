"""The `mxrec` command."""
