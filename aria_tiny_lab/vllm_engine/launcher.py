"""Recording as one rank of many, under torchrun or anything else that sets its variables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.traces.merge import files_of, load_ranks
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.vllm_engine.probe import STORE

LAUNCHED = "ARIA_LAB_LAUNCHED"  # set while a recording runs as one rank


def _rank_and_size() -> tuple[int, int]:
    try:
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    except ValueError as error:
        raise LabError(f"RANK and WORLD_SIZE must be whole numbers: {error}.") from error
    if not 0 <= rank < size:
        raise LabError(f"RANK is {rank}, and must lie from 0 to WORLD_SIZE - 1, which is {size - 1}.")
    return rank, size


def is_one_rank() -> bool:
    return LAUNCHED in os.environ


def stays_on_loopback() -> bool:
    """A launcher names a master's address for ranks on several machines, or the user names their interface."""
    on_one_machine = os.environ.get("MASTER_ADDR", "localhost") in ("localhost", "127.0.0.1")
    return is_one_rank() and on_one_machine and "GLOO_SOCKET_IFNAME" not in os.environ


@contextmanager
def meeting(path: Path, ranks: int) -> Iterator[None]:
    """The ranks meet at MASTER_ADDR if the launcher set it, and otherwise through a file beside the trace."""
    rank, size = _rank_and_size()
    if size == 1:
        yield
        return
    if size != ranks:
        raise LabError(f"WORLD_SIZE is {size}, and this run has {ranks} ranks.")
    path.parent.mkdir(parents=True, exist_ok=True)
    files_of(path, size)[rank].unlink(missing_ok=True)
    variables = {LAUNCHED: "1", "LOCAL_RANK": os.environ.get("LOCAL_RANK", str(rank))}
    store = path.absolute().with_name(f".{path.name}.store")
    if "MASTER_ADDR" not in os.environ and STORE not in os.environ:
        variables[STORE] = str(store)
    try:
        with patch.dict(os.environ, variables):
            yield
    finally:
        store.unlink(missing_ok=True)


def save(trace: Trace, path: Path) -> None:
    """Where the ranks share a folder, the last to finish leaves one file in place of them all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not is_one_rank():
        trace.save(path)
        return
    rank, size = _rank_and_size()
    files = files_of(path, size)
    trace.save(files[rank])
    with suppress(FileNotFoundError, LabError):  # another rank is still writing, or is joining them
        load_ranks(path).save(path)
        for file in files:
            file.unlink(missing_ok=True)
