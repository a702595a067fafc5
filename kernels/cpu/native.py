"""Compiles generated LLVM IR, keeps the machine code on disk, and loads it."""

import hashlib
import os
import pkgutil
import threading
import uuid
from collections.abc import Hashable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from moefuse import graph_ops

from . import disk_cache
from .targets import Target

_lock = threading.RLock()
# A fork must not happen halfway through a compilation.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cache
def _fingerprint() -> str:
    """Of everything but the kernel's own description that decides its machine code."""
    host = f"{llvmlite.__version__} {llvm.get_host_cpu_name()} {llvm.get_host_cpu_features().flatten()}"
    digest = hashlib.sha256(host.encode())
    for folder in (Path(__file__).parent, Path(graph_ops.__file__).parent):
        for source in sorted(folder.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


@cache
def _jit() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.create_lljit_compiler(use_jit_link=True)


def target_machine(target: Target | None) -> Any:
    """None is for code that suits every target: it is compiled for this CPU."""
    _jit()
    if target is None or target.emulated:
        triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features().flatten()
    else:
        triple, features = target.triple, ",".join(f"+{feature}" for feature in target.features)
    return llvm.Target.from_triple(triple).create_target_machine(features=features, reloc="pic", codemodel="small")


def optimise(ir: str, machine: Any) -> Any:
    module = llvm.parse_assembly(ir)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False  # done by hand
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


def build(ir: str, target: Target | None) -> bytes:
    """The exported names on one line, then the object file."""
    machine = target_machine(target)
    module = optimise(ir, machine)
    names = [f.name for f in module.functions if not f.is_declaration and f.linkage == llvm.Linkage.external]
    return " ".join(names).encode() + b"\n" + machine.emit_object(module)


def link(payload: bytes) -> dict[str, int]:
    """Loads what `build` made, for good, and gives its functions' addresses."""
    header, code = payload.split(b"\n", 1)
    names = header.decode().split()
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in names:
        builder.export_symbol(name)
    library = builder.link(_jit(), uuid.uuid4().hex)
    library.detach()
    return {name: library[name] for name in names}


_libraries: dict[tuple[Hashable, ...], dict[str, int]] = {}


def load(generator: str, target: Target | None, *description: Hashable) -> dict[str, int]:
    """Addresses of the functions in the IR that `generator`, 'module:function', writes for this description."""

    def generate() -> bytes:
        # Imported only here, so that a warm start loads neither Numba nor the generators.
        write_ir = pkgutil.resolve_name(f"{__package__}.{generator}")
        return build(write_ir(target, *description) if target else write_ir(*description), target)

    key = (generator, target, *description)
    with _lock:
        if key not in _libraries:
            _libraries[key] = link(disk_cache.contents("kernels", f"{_fingerprint()} {key!r}".encode(), generate))
        return _libraries[key]
