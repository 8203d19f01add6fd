"""The host process: it imports the heavy libraries once, then forks ranks from itself on request.

It leads its own session, so a terminal's Ctrl-C reaches only the program that started it, and everything the ranks
start can be found again. When that program closes the connection or dies, the host ends the session and removes the
scratch folder. It never computes and never touches a GPU: that is what keeps forking it safe.
"""

import gc
import importlib
import os
import pickle
import shutil
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, NoReturn

import psutil

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.program import OBJECTS_BETWEEN_COLLECTIONS

_COLLECTIVES = ("torch.distributed", "aria_tiny_lab.core.processes.small_sums")  # the modules that wait for other ranks


class Raised(NamedTuple):
    """What a rank says of an error. The message is for people, and the rest for the code that explains it."""

    message: str
    types: list[str]  # of the error and of those that led to it
    in_collective: bool
    seconds: float  # since the call began


def _raised(error: BaseException, seconds: float = 0) -> dict[str, Any]:
    """The fields of `Raised`, as plain values, since this file is `__main__` here."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return Raised(
        message=str(error) if isinstance(error, LabError) else one_line(error),
        types=[type(cause).__name__ for cause in causes],
        in_collective=isinstance(error, RuntimeError) and modules[-1].startswith(_COLLECTIVES),
        seconds=seconds,
    )._asdict()


def end_session(session: int) -> None:
    """Kill every other process of a session. Python's resource trackers go last: they unlink shared memory first."""
    patience = time.monotonic() + 3
    while time.monotonic() < patience + 3:
        alive = False
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if pid == os.getpid() or os.getsid(pid) != session:
                    continue
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    alive = True
                    if "resource_tracker" not in " ".join(process.cmdline()) or time.monotonic() > patience:
                        process.kill()
        if not alive:
            return
        time.sleep(0.01)


def _serve(host: Connection, rank: int) -> NoReturn:
    """A rank's life. The first request builds its worker; each later one calls a method of that worker."""
    worker: Any = None
    with suppress(BaseException):
        while True:
            request = host.recv_bytes()
            start = time.monotonic()
            reply: tuple[str, object]
            try:
                target, args = pickle.loads(request)
                if worker is None:
                    worker, value = target(rank, *args), None
                else:
                    value = getattr(worker, target)(*args)
                reply = "done", pickle.dumps(value)
            except BaseException as error:  # stay alive, so that the other ranks do not fail too and hide the cause
                traceback.print_exc()
                reply = "raised", _raised(error, time.monotonic() - start)
            host.send(reply)
    os._exit(0)


def _relay(parent: Connection) -> None:
    ranks: dict[Any, tuple[int, int]] = {}  # connection: rank, process id
    while True:
        source: Any = wait([parent, *ranks])[0]
        if source is not parent:
            rank, pid = ranks[source]
            try:
                reply = source.recv()
            except (EOFError, OSError):
                del ranks[source]
                reply = "died", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            parent.send((rank, *reply))
            continue
        command, payload = parent.recv()
        if command == "fork":
            for rank in range(payload):
                ours, theirs = Pipe()
                if (pid := os.fork()) == 0:
                    for connection in (parent, ours, *ranks):
                        connection.close()
                    _serve(theirs, rank)
                theirs.close()
                ranks[ours] = rank, pid
        elif command == "send":
            for connection in ranks:
                with suppress(OSError):  # its death is reported on the next turn
                    connection.send_bytes(payload)
        else:
            end_session(os.getpid())
            while ranks:
                os.waitpid(ranks.popitem()[1][1], 0)
            parent.send((None, "stopped", None))


def main(descriptor: str, scratch: str, *preload: str) -> NoReturn:
    parent = Connection(int(descriptor))
    os.set_inheritable(parent.fileno(), False)
    # With more ranks than cores, gloo's network thread preempts the thread whose lock it needs and then spins.
    # Linux's batch policy stops that preemption, and makes an all-reduce several times faster.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Jupyter installs this checker of web addresses. vLLM's jsonschema would then spend seconds building its grammar.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    try:
        gc.disable()  # importing makes millions of objects and no garbage
        for module in preload:
            importlib.import_module(module)
        gc.freeze()  # so that a rank's collector does not copy the pages that it shares with the host
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
        gc.enable()
        _relay(parent)
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        traceback.print_exc()
        parent.send((None, "raised", _raised(error)))
    finally:
        end_session(os.getpid())
        with suppress(ChildProcessError):
            while True:
                os.wait()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
