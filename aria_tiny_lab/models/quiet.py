"""Keep transformers from writing on the screen while the lab builds, saves or loads a model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """No warnings and no bars, and the caller's settings back afterwards. The hub's download bars are left alone."""
    from transformers import logging

    with ExitStack() as restore:
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        before = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
        restore.callback(logging.set_tqdm_hook, before)
        yield
