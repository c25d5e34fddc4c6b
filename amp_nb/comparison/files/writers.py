"""Tells which paths a call is about to change: from Python's audit events, or from a stand-in where there is none."""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import reduce
from typing import Any
from unittest.mock import patch

# These open their file in C++ or Rust. Each has its module, its name there, and the place of its path argument.
_NATIVE_WRITERS = (
    ("torch", "PyTorchFileWriter.__init__", 1),  # torch.save and torch.export.save
    ("torch.jit", "RecursiveScriptModule.save", 1),
    ("torch.jit", "ScriptFunction.save", 1),
    ("safetensors.torch", "serialize_file", 1),
    ("safetensors.numpy", "serialize_file", 1),
    ("tokenizers", "Tokenizer.save", 1),
    ("pandas", "DataFrame.to_parquet", 1),
    ("cv2", "imwrite", 0),
)
_PATH_KEYWORDS = ("f", "path", "filename")
Changes = Iterator[tuple[str, bool]]  # each path, and whether the call's result depends on what it holds now


def _resolved(path: Any, dir_fd: int | None = None, follow: bool = False) -> str:
    """Empty for a file object or a descriptor. Unless `follow`, a link means the link itself."""
    if not isinstance(path, str | bytes | os.PathLike):
        return ""
    text = os.path.join("" if dir_fd in (None, -1) else f"/proc/self/fd/{dir_fd}", os.fsdecode(path))
    folder, name = os.path.split(text.rstrip(os.sep))
    if follow or name in ("", ".", ".."):
        return os.path.realpath(text)
    return os.path.join(os.path.realpath(folder), name)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _open(file: Any, mode: object, flags: int) -> Changes:
    if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC) and (path := _resolved(file, follow=True)):
        is_writable = os.path.isfile(path) and os.access(path, os.W_OK) and not flags & os.O_EXCL
        if is_writable or not os.path.exists(path):
            yield path, not flags & os.O_TRUNC


def _create(path: Any, dir_fd: int) -> Changes:
    if (found := _resolved(path, dir_fd)) and not os.path.lexists(found):
        yield found, False


def _remove(path: Any, dir_fd: int) -> Changes:
    """A folder that holds anything makes the call fail."""
    if os.path.lexists(found := _resolved(path, dir_fd)) and not (_is_folder(found) and os.listdir(found)):
        yield found, False


def _remove_tree(path: Any, dir_fd: int | None = None) -> Changes:
    if _is_folder(found := _resolved(path, dir_fd)):
        yield found, False


def _rename(source: Any, target: Any, source_fd: int, target_fd: int) -> Changes:
    if os.path.lexists(found := _resolved(source, source_fd)):
        yield found, True
        yield from (*_create(target, target_fd), *_remove(target, target_fd))


def _link(source: Any, target: Any, source_fd: int, target_fd: int) -> Changes:
    """A write to the new name would reach the original."""
    yield from (*_open(_resolved(source, source_fd), None, os.O_RDWR), *_create(target, target_fd))


CHANGES: dict[str, Callable[..., Changes]] = {
    "open": _open,
    "os.truncate": lambda path, length: _open(path, None, os.O_RDWR),
    "os.mkdir": lambda path, mode, dir_fd: _create(path, dir_fd),
    "os.symlink": lambda source, target, dir_fd: _create(target, dir_fd),
    "os.link": _link,
    "os.rename": _rename,
    "os.remove": _remove,
    "os.rmdir": _remove,
    "shutil.rmtree": _remove_tree,
}


def announce_native_writers(stack: ExitStack, words: set[str]) -> None:
    """They raise the audit event of `open` until `stack` closes. `words` are those of the cell's code."""
    for module, _, _ in _NATIVE_WRITERS:
        # A module that a trial imports would be too late, and transformers imports safetensors only to save.
        package = module.partition(".")[0]
        if (package in words or package == "safetensors") and importlib.util.find_spec(package):
            importlib.import_module(module)
    for holder, name, writer, position in _native_writers():
        stack.enter_context(patch.object(holder, name, _announcing(writer, position)))


def _native_writers() -> Iterator[tuple[object, str, Any, int]]:
    for module, path, position in _NATIVE_WRITERS:
        *classes, name = path.split(".")
        holder = reduce(lambda outer, inner: getattr(outer, inner, None), classes, sys.modules.get(module))
        if holder is not None and hasattr(holder, name):
            yield holder, name, getattr(holder, name), position


def _announcing(writer: Callable[..., Any], position: int) -> Callable[..., Any]:
    def announcing(*args: Any, **kwargs: Any) -> Any:
        for path in (
            *args[position : position + 1],
            *(kwargs[key] for key in _PATH_KEYWORDS if key in kwargs),
        ):
            sys.audit("open", path, "w", os.O_WRONLY | os.O_TRUNC)
        return writer(*args, **kwargs)

    return announcing
