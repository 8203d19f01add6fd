"""The dtypes that a run can have, by name. `devices` has them as torch's."""

from aria_tiny_lab.core.errors import LabError

DTYPE_NAMES = ("float32", "bfloat16", "float16")


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def known_dtype(dtype: object) -> str:
    name = dtype_name(dtype)
    if name not in DTYPE_NAMES:
        raise LabError(f"Unknown dtype {name!r}. Use one of {', '.join(DTYPE_NAMES)}.")
    return name
