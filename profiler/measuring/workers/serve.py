"""The inside of a worker process: it runs the calls that arrive on a socket until its parent goes."""

import ctypes
import os
import resource
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

from cdmpp.errors import DeviceError

_PR_SET_PDEATHSIG = 1
_LONGEST_MESSAGE = 300


def die_with_parent() -> None:
    """Even if the parent gets `kill -9` while this process hangs in a kernel, or is paused."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        return
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def brief(error: BaseException) -> str:
    """TVM's errors hold whole programs, with the cause on the first line or in the last."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return (lines[-1] if lines[-1].startswith("Error message") else lines[0])[:_LONGEST_MESSAGE].rstrip(".: ")


def _serve(connection: Connection, cores: list[int]) -> None:
    die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
    connection.send(None)
    reply: tuple[object, DeviceError | str | None]
    while True:
        try:
            function, arguments = connection.recv()
            reply = function(*arguments), None
        except EOFError:
            return
        except DeviceError as error:
            reply = None, error
        except OSError as error:  # such as a full disk, which is no candidate's fault
            reply = None, DeviceError(f"A worker cannot go on: {error}.")
        except Exception as error:
            reply = None, brief(error)
        connection.send(reply)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), list(map(int, sys.argv[2:])))
