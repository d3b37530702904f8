"""Compiled kernels on disk, named by a hash of all that they were made from.

Numba's own cache misses edits to helpers in other files, and will not read a folder that it cannot
write to, as when an image is warmed by one user and run by another.
"""

import contextlib
import functools
import hashlib
import importlib.resources
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import IndexDataCacheFile
from numba.misc.appdirs import user_cache_dir

_RELATIVE_IMPORT = re.compile(rb"^ *from (\.+)([\w.]*) import (\([^)]*|.*)", re.M)
_PACKAGE = Path(__file__).parents[1]


@functools.cache
def _root() -> Any:
    """Kept, since each call would read a zip's whole directory again."""
    return importlib.resources.files(__name__.partition(".")[0])


def _located(path: Path) -> Any:
    """The package's own files may be in a zip, as Spark's --py-files leaves them."""
    if not path.is_relative_to(_PACKAGE):
        return path
    return _root().joinpath(*path.relative_to(_PACKAGE).parts)


@functools.cache
def _read(path: Path) -> bytes:
    return _located(path).read_bytes()


@functools.cache
def imported_files(path: Path) -> list[Path]:
    """Those of this package."""
    imported = []
    for dots, module, names in _RELATIVE_IMPORT.findall(_read(path)):
        target = path.parents[len(dots) - 1].joinpath(*module.decode().split("."))
        inside = [target / f"{name}.py" for name in re.findall(r"\w+", names.decode())]
        modules = (
            [file for file in inside if _located(file).is_file()] or [target / "__init__.py"]
            if _located(target).is_dir()
            else []
        )
        imported += modules or [target.with_suffix(".py")]
    return imported


def reached_files(path: Path) -> list[Path]:
    reached = [path]
    for file in reached:
        reached += [other for other in dict.fromkeys(imported_files(file)) if other not in reached]
    return reached


def source_hash(path: Path, settings: Any) -> str:
    """Of this file and all that it imports, the tools, and the compiler's settings."""
    tools = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, settings
    parts = [repr(tools).encode(), *map(_read, reached_files(path))]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _folders() -> Iterator[Path]:
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR, "manyfit")
    yield Path(__file__).parent / "__pycache__"
    yield Path(user_cache_dir("numba", appauthor=False), "manyfit")


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


@functools.cache
def _announce() -> None:
    """Someone at a terminal would otherwise take the wait for the speed of a fit."""
    if sys.stderr is not None and sys.stderr.isatty():
        print("manyfit: compiling, which happens once for each kind of fit.", file=sys.stderr)


def from_disk(name: str, build: Callable[[], Any], reduce: Callable, rebuild: Callable) -> Any:
    """From the first folder that has it, or else built and kept in the first that is writable.

    A damaged or unwritable cache costs a compilation, never the call.
    """
    for folder in _folders():
        file = IndexDataCacheFile(str(folder), name, source_stamp=name)
        with contextlib.suppress(Exception):
            if (saved := file.load(name)) is not None:
                return rebuild(saved)
        if _is_writable(folder):
            _announce()
            result = build()
            with contextlib.suppress(Exception):
                file.flush()
                file.save(name, reduce(result))
            return result
    return build()
