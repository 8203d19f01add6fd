"""A host that is started before its engine exists, so that it imports its libraries while the command imports torch."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from aria_tiny_lab.core.processes.ranks import Host

_waiting: dict[Hashable, Host] = {}


@contextmanager
def offer(purpose: Hashable, host: Host) -> Iterator[None]:
    """If no engine has taken the host by the end, it is closed."""
    _waiting[purpose] = host
    try:
        yield
    finally:
        if unused := take(purpose):
            unused.close()


def take(purpose: Hashable) -> Host | None:
    """The host that waits for this purpose, if there is one. It is then the caller's to close."""
    return _waiting.pop(purpose, None)
