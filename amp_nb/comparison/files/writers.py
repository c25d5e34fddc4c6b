"""The functions through which Python code changes files, and which paths a call of each would change."""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class Change(NamedTuple):
    path: str
    needs_contents: bool  # whether the call's result depends on what the file holds now


Changes = Callable[..., Iterator[Change]]


def _resolved(path: object, dir_fd: int | None = None, follow: bool = False) -> str | None:
    """None for a file object or a descriptor. Unless `follow`, a link means the link itself."""
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    text = os.fsdecode(path)
    if dir_fd is not None:
        text = os.path.join(f"/proc/self/fd/{dir_fd}", text)
    folder, name = os.path.split(text.rstrip(os.sep))
    if follow or name in ("", ".", ".."):
        return os.path.realpath(text)
    return os.path.join(os.path.realpath(folder), name)


def _write(
    file: object, keeps: bool, only_if_new: bool = False, dir_fd: int | None = None
) -> Iterator[Change]:
    path = _resolved(file, dir_fd, follow=True)
    if path and not os.path.exists(path):
        yield Change(path, False)
    elif path and os.path.isfile(path) and os.access(path, os.W_OK) and not only_if_new:
        yield Change(path, keeps)


def _open(file: object, mode: str = "r", *_: Any, **__: Any) -> Iterator[Change]:
    if set(mode) & set("wax+"):
        yield from _write(file, keeps="w" not in mode, only_if_new="x" in mode)


def _os_open(path: object, flags: int, mode: int = 0, *, dir_fd: int | None = None) -> Iterator[Change]:
    if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC):
        yield from _write(path, not flags & os.O_TRUNC, bool(flags & os.O_EXCL), dir_fd)


def _truncate(path: object, length: int) -> Iterator[Change]:
    return _write(path, keeps=True)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _remove(path: object, *, dir_fd: int | None = None) -> Iterator[Change]:
    if (found := _resolved(path, dir_fd)) and os.path.lexists(found) and not _is_folder(found):
        yield Change(found, False)


def _rmdir(path: object, *, dir_fd: int | None = None) -> Iterator[Change]:
    if (found := _resolved(path, dir_fd)) and _is_folder(found) and not os.listdir(found):
        yield Change(found, False)


def _rmtree(path: object, *_: Any, dir_fd: int | None = None, **__: Any) -> Iterator[Change]:
    if (found := _resolved(path, dir_fd)) and _is_folder(found):
        yield Change(found, False)


def _create(path: object, mode: int = 0, *, dir_fd: int | None = None) -> Iterator[Change]:
    if (found := _resolved(path, dir_fd)) and not os.path.lexists(found):
        yield Change(found, False)


def _rename(
    src: object, dst: object, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
) -> Iterator[Change]:
    source, target = _resolved(src, src_dir_fd), _resolved(dst, dst_dir_fd)
    if source and target and os.path.lexists(source):
        yield Change(source, True)
        if not (_is_folder(target) and os.listdir(target)):  # which the call refuses to replace
            yield Change(target, False)


def _symlink(src: object, dst: object, *_: Any, dir_fd: int | None = None, **__: Any) -> Iterator[Change]:
    return _create(dst, dir_fd=dir_fd)


def _link(
    src: object, dst: object, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None, **_: Any
) -> Iterator[Change]:
    yield from _write(src, keeps=True, dir_fd=src_dir_fd)  # a write to the new name would reach the original
    yield from _create(dst, dir_fd=dst_dir_fd)


def _saves_to(position: int, keyword: str) -> Changes:
    """For a function that opens its file in C or Rust, out of sight of Python's `open`."""

    def changes(*args: Any, **kwargs: Any) -> Iterator[Change]:
        return _write(args[position] if position < len(args) else kwargs.get(keyword), keeps=False)

    return changes


@dataclass(frozen=True)
class Writer:
    module: str
    name: str  # in that module, or Class.method
    changes: Changes

    def place(self) -> tuple[object, str] | None:
        """The module or class that defines it, and its name there; None if it has not been imported."""
        holder: object = sys.modules.get(self.module)
        *classes, name = self.name.split(".")
        for each in classes:
            holder = getattr(holder, each, None)
        return (holder, name) if hasattr(holder, name) else None


WRITERS = (
    Writer("builtins", "open", _open),
    Writer("io", "open", _open),
    Writer("os", "open", _os_open),
    Writer("os", "truncate", _truncate),
    Writer("os", "remove", _remove),
    Writer("os", "unlink", _remove),
    Writer("os", "rmdir", _rmdir),
    Writer("os", "mkdir", _create),
    Writer("os", "rename", _rename),
    Writer("os", "replace", _rename),
    Writer("os", "symlink", _symlink),
    Writer("os", "link", _link),
    Writer("shutil", "rmtree", _rmtree),
    Writer("torch", "save", _saves_to(1, "f")),
    Writer("torch.export", "save", _saves_to(1, "f")),
    Writer("torch.jit", "save", _saves_to(1, "f")),
    Writer("torch.jit", "RecursiveScriptModule.save", _saves_to(1, "f")),
    Writer("safetensors", "serialize_file", _saves_to(1, "filename")),
    Writer("pandas", "DataFrame.to_parquet", _saves_to(1, "path")),
    Writer("cv2", "imwrite", _saves_to(0, "filename")),
)

# Names in a cell's code that stand for a way to write files that the list above does not cover.
UNGUARDED = {
    "a shell command or another program": {"system", "getoutput", "subprocess", "Popen", "check_call"},
    "h5py": {"h5py", "to_hdf"},
    "a database": {"sqlite3", "lmdb", "to_sql"},
    "pyarrow": {"write_table", "write_feather"},
    "an online service": {"wandb", "mlflow", "push_to_hub"},
}


def import_late_writers() -> None:
    """transformers imports safetensors only when it saves, which would be too late to guard it."""
    if "safetensors" not in sys.modules and importlib.util.find_spec("safetensors"):
        importlib.import_module("safetensors")
