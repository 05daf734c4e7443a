"""Loaded by every Python under Wine 8, to step around what it does otherwise than Windows."""

import _winapi
import sys

# Both end in functions that Wine lacks, and the standard library does without them.
sys.modules["_wmi"] = None
del _winapi.CopyFile2

INTERNAL_ERROR = 1359
create_process = _winapi.CreateProcess


def create_process_again(*arguments):
    """Wine fails to start about one process in thousands. Only that is tried again."""
    try:
        return create_process(*arguments)
    except OSError as error:
        if error.winerror != INTERNAL_ERROR:
            raise
    return create_process(*arguments)


_winapi.CreateProcess = create_process_again
