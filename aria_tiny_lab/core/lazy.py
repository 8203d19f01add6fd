"""A package's names, each imported when it is first used.

Ranks, and every program that uses vLLM, import our packages in passing, and must not wait for pandas or IPython. So a
package lists its names as plain imports under `if TYPE_CHECKING:`, where editors and mypy see them.
This reads that list.
"""

import ast
from collections.abc import Callable
from importlib import import_module
from pathlib import Path


def lazy_names(package: str, file: str) -> tuple[Callable[[str], object], list[str]]:
    """Returns the `__getattr__` and the `__all__` of the package whose `__init__.py` is `file`."""
    module = ast.parse(Path(file).read_bytes())
    for_type_checkers = next(statement for statement in module.body if isinstance(statement, ast.If))
    imports = [statement for statement in for_type_checkers.body if isinstance(statement, ast.ImportFrom)]
    home_of = {alias.name: str(statement.module) for statement in imports for alias in statement.names}

    def look_up(name: str) -> object:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(home_of[name]), name)

    return look_up, sorted(home_of)
