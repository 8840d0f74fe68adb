"""Harmless values that torch's weights-only loader does not know, by their names in a pickle."""

from __future__ import annotations

from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np


class _NumpyDtype:
    """A real dtype's pickled state can declare that raw bytes are object pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code


def _numpy_scalar(dtype: _NumpyDtype, data: bytes) -> Any:
    return np.frombuffer(data, np.dtype(dtype.code))[0]  # which refuses object dtypes


_SCALARS = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
_PATHS = {"Path": Path, "PosixPath": Path, "PurePosixPath": PurePosixPath}
_PATHS.update(dict.fromkeys(("WindowsPath", "PureWindowsPath"), PureWindowsPath))

BY_NAME: dict[str, Any] = {
    "fractions.Fraction": Fraction,
    "numpy.dtype": _NumpyDtype,
    **dict.fromkeys(_SCALARS, _numpy_scalar),
    **{
        f"{module}.{name}": kind
        for module in ("pathlib", "pathlib._local")
        for name, kind in _PATHS.items()
    },
}

# Arrays need real dtypes, so these come only with a caller's own permission for numpy.ndarray.
FOR_ARRAYS: dict[str, Any] = {
    "numpy.dtype": np.dtype,
    **dict.fromkeys(_SCALARS, np.float64().__reduce__()[0]),
    **{f"dtype {code}": type(np.dtype(code)) for code in "?bBhHiIlLefdFD"},
}
