"""Telling a full or read-only disk from other errors."""

import errno
import os
import sqlite3
from pathlib import Path

_CAUSES = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)]
_SQLITE_CAUSES = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")


def is_disk_error(error: BaseException) -> bool:
    return any(cause in str(error) for cause in _CAUSES)


def describe_disk_error(error: BaseException, run_folder: Path) -> str | None:
    if isinstance(error, sqlite3.OperationalError) and error.sqlite_errorname.startswith(_SQLITE_CAUSES):
        return (
            f"Cannot sort the rows: {error}. That needs room for about twice the data in the temporary folder. "
            "Free some, or set TMPDIR to a folder that has it."
        )
    # By its text, since safetensors and the tokenizers wrap it in errors of their own.
    cause = next((cause for cause in _CAUSES if cause in str(error)), None)
    return cause and (
        f"Cannot write to {run_folder}: {cause}. The last checkpoint is whole. "
        "Make the disk writable, free some space or lower spec.checkpoint.keep, and the phase will resume from it."
    )
