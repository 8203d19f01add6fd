"""A package's names, imported on first use. Ranks, and every program that uses vLLM, import our packages in passing."""

from collections.abc import Callable
from importlib import import_module


def lazy_names(package: str, homes: dict[str, str]) -> tuple[Callable[[str], object], list[str]]:
    """`homes` gives, for each module of aria_tiny_lab, the names to take from it. Returns __getattr__ and __all__."""
    home_of = {name: module for module, names in homes.items() for name in names.split()}

    def look_up(name: str) -> object:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"aria_tiny_lab.{home_of[name]}"), name)

    return look_up, sorted(home_of)
