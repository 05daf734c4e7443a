"""Loaded by every Python under Wine, which fails to start about one process in thousands. Only that is tried again."""

import _winapi

INTERNAL_ERROR = 1359
create_process = _winapi.CreateProcess


def create_process_again(*arguments):
    try:
        return create_process(*arguments)
    except OSError as error:
        if error.winerror != INTERNAL_ERROR:
            raise
    return create_process(*arguments)


_winapi.CreateProcess = create_process_again
