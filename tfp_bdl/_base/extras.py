"""Packages that only some features need."""

import importlib
from types import ModuleType


def require(module: str, extra: str, *, package: str | None = None) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise ImportError(
            f"This needs {package}: `pip install {package}`, or tfp_bdl's extra `{extra}`."
        ) from error
