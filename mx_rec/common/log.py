"""The package's logger, and text tables for it and for the command line."""

import logging
import os
from typing import Sequence

from mx_rec.common.validation import check_choice

logger = logging.getLogger("mx_rec")


def configure_logging(rank: int, rank_count: int) -> None:
    """Sends the log to standard error, unless the program has configured logging itself."""
    level = os.environ.get("MXREC_LOG_LEVEL")
    if level:
        levels = ["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]
        logger.setLevel(check_choice("MXREC_LOG_LEVEL", level.upper(), levels))
    elif logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        source = f"mx_rec rank {rank}" if rank_count > 1 else "mx_rec"
        handler.setFormatter(logging.Formatter(f"[{source}] %(levelname)s: %(message)s"))
        # A program may configure logging later, and would then see every line twice.
        handler.addFilter(lambda _: not logging.getLogger().handlers)
        logger.addHandler(handler)


def format_table(rows: Sequence[Sequence[str]], alignments: str = "") -> str:
    """Returns `rows` as aligned text. `alignments` has "<" or ">" for each column, and defaults to "<"."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    formats = [f"{alignment}{width}" for alignment, width in zip(alignments.ljust(len(widths), "<"), widths)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
