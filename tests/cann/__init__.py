"""A stand-in for CANN. Its aclnn entry points run the generated host code, and the kernels on the simulator."""

import ctypes
import json
import re
import shutil
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from moefuse.kernels import ascend
from moefuse.kernels.ascend.project import project_files
from moefuse.kernels.cpu.gxx import cached_library, compile_library, write_files
from moefuse.kernels.simulator.chips import CHIPS, library_path, model_sources

HERE = Path(__file__).parent
HEADERS = {str(path.relative_to(HERE / "include")): path.read_text() for path in sorted(HERE.glob("include/**/*.h"))}
DEVICE_NAMES = {"ascend910b": "Ascend910B2", "ascend950": "Ascend950PR_9599"}
# As CANN's generator declares each kind of attribute, and as its tiling then gets it.
C_TYPES = {
    "int": ("int64_t",) * 2,
    "float": ("double", "float"),
    "bool": ("bool",) * 2,
    "str": ("char *", "std::string"),
}
_KILOBYTES = {"ascend910b": (192, 512, 64, 64, 128), "ascend950": (248, 512, 64, 64, 256)}
_LINKED = (
    "ascend_hal c_sec ge_runner graph hccl msprofiler nnopbase platform runtime opapi acl_op_compiler acl_tdt_channel"
)


@cache
def host_path(soc):
    (chip,), operators = (chip for chip in CHIPS.values() if chip.soc == soc), ascend.operators_on(soc)
    main = "".join(f'#include "op_host/{ascend.entry_name(operator)}.cpp"\n' for operator in operators)
    names = ", ".join(f'{{"{operator.ge_type}", "{operator.name}"}}' for operator in operators)
    sizes = ", ".join(str(size << 10) for size in _KILOBYTES[soc])
    main += f'#include "host.h"\nfe::PlatFormInfos platform{{{chip.cube_cores}, {{{sizes}}}}};\n'
    main += f"const std::map<std::string, const char*> KERNEL_NAMES = {{{names}}};\n"
    own = {"host.h": (HERE / "host.h").read_text(), "launch.h": model_sources()["launch.h"], **HEADERS}
    flags = ["-fvisibility=hidden", str(library_path(soc, chip.architecture))]
    return cached_library(
        f"tests/host-{soc}.so", {"main.cc": main, **own, **project_files(soc)}, flags, "the host code"
    )


@cache
def host(soc):
    library = ctypes.CDLL(str(host_path(soc)))
    library.describe.restype = library.infer.restype = ctypes.c_char_p
    library.last_stream.restype = ctypes.c_void_p
    return library


def op_def(soc, ge_type):
    return json.loads(host(soc).describe(ge_type.encode()))


def _entry_points(ge_type, described):
    """The header and the definitions, made from the OpDef alone."""
    inputs, outputs = ([each["name"] for each in described[role]] for role in ("inputs", "outputs"))
    attrs = [(each["name"], *C_TYPES[each["kind"]]) for each in described["attrs"]]
    parameters = [f"const aclTensor *{name}" for name in inputs] + [f"{declared} {name}" for name, declared, _ in attrs]
    parameters += [*(f"const aclTensor *{name}" for name in outputs), "uint64_t *size", "aclOpExecutor **executor"]
    first = f"aclnnStatus aclnn{ge_type}GetWorkspaceSize({', '.join(parameters)})"
    second = f"aclnnStatus aclnn{ge_type}(void *workspace, uint64_t size, aclOpExecutor *executor, void *stream)"
    values = ", ".join(f"{held}({name})" for name, _, held in attrs)
    return (
        f"{first};\n{second};\n",
        f'{first} {{ return tile("{ge_type}", {{{", ".join(inputs + outputs)}}}, {{{values}}}, size, executor); }}\n'
        f'{second} {{ return run("{ge_type}", workspace, size, executor, stream); }}\n',
    )


def _wanted_by_mindspore():
    """Every CANN symbol that its Ascend plugin links or looks up."""
    root, found = Path(find_spec("mindspore").origin).parent, {"HcclSetConfig", "aclnnInit", "aclnnFinalize"}
    for header in root.glob("include/**/ascend/**/symbol_interface/*.h"):
        found.update(re.findall(r"^ORIGIN_METHOD\w*\((\w+),", header.read_text(), re.MULTILINE))
    libraries = [
        *root.glob("lib/plugin/*ascend*.so*"),
        *root.glob("lib/plugin/ascend/**/*.so"),
        *root.glob("lib/*ge_backend*"),
    ]
    command = ["nm", "-D", "--undefined-only", *(path for path in libraries if path.is_file())]
    undefined = re.findall(r" U (\S+)", subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    ours = r"acl|rt[A-Z]|hal|Hccl|Hcom|Msprof|_ZN?K?(2ge|2fe|2op|4gert|4domi)|_ZT[IV]N2ge"
    return found | {name for name in undefined if re.match(ours, name) and "@" not in name}


def build_runtime(home):
    """Gives the library that has every function. The others only link it."""
    source = (HERE / "runtime.cc").read_text()
    idle = sorted(
        name for name in _wanted_by_mindspore() if f" {name}(" not in source and "13StatusFactory" not in name
    )
    stubs = "".join(f'extern "C" long {name}() {{ return 0; }}\n' for name in idle)
    write_files(home, {f"include/{name}": text for name, text in HEADERS.items()})
    for folder in ("lib64", "opp"):
        (home / folder).mkdir()
    runtime, flags = home / "lib64" / "libascendcl.so", ["-D_GLIBCXX_USE_CXX11_ABI=0", "-Wl,-soname,libascendcl.so"]
    runtime.write_bytes(compile_library({"main.cc": source + stubs, **HEADERS}, flags, "the runtime"))
    empty = compile_library({"main.cc": ""}, ["-Wl,--no-as-needed", str(runtime), "-Wl,-rpath,$ORIGIN"], "the runtime")
    for name in _LINKED.split():
        runtime.with_name(f"lib{name}.so").write_bytes(empty)
    return runtime


def build_package(soc, folder, runtime):
    """What the vendor's installer would leave in vendors/moefuse."""
    files, definitions = {"bin/set_env.bash": ""}, ""
    for operator in ascend.operators_on(soc):
        header, definition = _entry_points(operator.ge_type, op_def(soc, operator.ge_type))
        files[f"op_api/include/aclnn_{ascend.entry_name(operator)}.h"] = header
        definitions += definition
    source = f"""#include <any>
#include <string>
#include "acl/acl_base.h"
using aclnnStatus = int;
struct aclOpExecutor;
extern "C" {{
int tile(const char*, std::vector<const aclTensor*>, std::vector<std::any>, uint64_t*, aclOpExecutor**);
int run(const char*, void*, uint64_t, aclOpExecutor*, void*);
{definitions}}}
"""
    write_files(folder, files)
    flags = ["-Wl,--no-as-needed", str(host_path(soc)), str(runtime), f"-Wl,-rpath,{runtime.parent}"]
    library = cached_library(f"tests/opapi-{soc}.so", {"main.cc": source, **HEADERS}, flags, "the entry points")
    (folder / "op_api" / "lib").mkdir()
    shutil.copy(library, folder / "op_api" / "lib" / "libcust_opapi.so")
    return folder


def environment(home, soc):
    return {
        "ASCEND_HOME_PATH": home,
        "ASCEND_OPP_PATH": home / "opp",
        "LD_LIBRARY_PATH": home / "lib64",
        "MS_ALLOC_CONF": "enable_vmm:False",
        "STAND_IN_CHIP": DEVICE_NAMES[soc],
    }
