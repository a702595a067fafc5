"""Builds C++ for the host with g++: the simulator, and the glue that MindSpore demands."""

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from . import disk_cache


def write_files(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def compile_library(sources: Mapping[str, str], flags: Sequence[str], purpose: str) -> bytes:
    """`sources` has each file's text by its path. The first is compiled, and may include the others."""
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), sources)
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-I.", next(iter(sources)), *flags, "-o", "library.so"]
        try:
            subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
        except FileNotFoundError:
            raise ImportError(f"moefuse needs g++ once, to build {purpose}") from None
        except subprocess.CalledProcessError as error:
            raise ImportError(f"g++ could not build {purpose}:\n{error.stderr}") from None
        return Path(folder, "library.so").read_bytes()


def cached_library(name: str, sources: Mapping[str, str], flags: Sequence[str], purpose: str) -> Path:
    return disk_cache.file(name, repr((sources, flags)).encode(), partial(compile_library, sources, flags, purpose))
