"""Ends a launcher's processes and removes its folder once its own input closes, even if its parent is killed.

It is run as a script, with the folder as its argument and the launcher's process group on its input.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress

GRACE_SECONDS = 2  # For a launcher to clean up.


def end_group(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.01)
            os.killpg(group, 0)
        os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    if announced := sys.stdin.read():
        end_group(int(announced))
    shutil.rmtree(sys.argv[1], ignore_errors=True)
