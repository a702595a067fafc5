"""Keeps compiled code between processes. What is damaged, outdated or open to other users' writes is built again."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path, user_data_path

_DIGEST_SIZE = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("MOEFUSE_CACHE_DIR") or user_cache_path("moefuse")).absolute()


def data_folder() -> Path:
    """For what is installed on request, and so is not made again when it goes missing."""
    return Path(os.environ.get("MOEFUSE_DATA_DIR") or user_data_path("moefuse")).absolute()


def _sealed(payload: bytes, recipe: bytes) -> bytes:
    """The digest goes last, where a shared library's loader does not look."""
    return payload + hashlib.sha256(recipe + payload).digest()


def require_private(folder: Path) -> None:
    """Takes a folder directly inside the cache or the data folder. Whoever can write to that could swap it."""
    for each in (folder.parent, folder):
        status = each.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError(f"others can write to {each}, so moefuse keeps and loads no code there")


def make_private(folder: Path) -> None:
    for each in (folder.parent, folder):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
    require_private(folder)


def _read(path: Path, recipe: bytes) -> bytes | None:
    with suppress(OSError):
        require_private(path.parent)
        stored = path.read_bytes()
        if stored == _sealed(stored[:-_DIGEST_SIZE], recipe):
            return stored[:-_DIGEST_SIZE]
    return None


def _write(path: Path, payload: bytes, recipe: bytes) -> None:
    make_private(path.parent)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as temporary:
        temporary.write(_sealed(payload, recipe))
    os.replace(temporary.name, path)


def contents(folder: str, recipe: bytes, build: Callable[[], bytes]) -> bytes:
    """`recipe` is all that decides what `build` returns."""
    path = cache_folder() / folder / hashlib.sha256(recipe).hexdigest()[:32]
    payload = _read(path, recipe)
    if payload is None:
        payload = build()
        with suppress(OSError):  # then the next process builds it again
            _write(path, payload, recipe)
    return payload


def file(name: str, recipe: bytes, build: Callable[[], bytes]) -> Path:
    """For what must be a file of a fixed name. Without a usable cache, it lasts as long as the process."""
    path = cache_folder() / name
    if _read(path, recipe) is None:
        payload = build()
        try:
            _write(path, payload, recipe)
        except OSError:
            path = Path(tempfile.mkdtemp(prefix="moefuse"), name)
            atexit.register(shutil.rmtree, path.parents[1], ignore_errors=True)
            _write(path, payload, recipe)
    return path
