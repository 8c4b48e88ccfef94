"""The engine's C declarations, checked against NVIDIA's own headers and libraries."""

import ctypes
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

FFI = Path(__file__).parents[2] / "crates" / "ringlet-nccl" / "src" / "ffi"
RAW = (FFI / "raw.rs").read_text()

C_TYPES = {
    "c_char": "char",
    "c_int": "int",
    "c_uchar": "unsigned char",
    "c_uint": "unsigned int",
    "c_ushort": "unsigned short",
    "c_void": "void",
    "u64": "unsigned long long",
    "usize": "size_t",
}
ALIASES = re.findall(r"^pub type (\w+) = (.+);", RAW, re.M)
CONSTANTS = re.findall(r"^pub const (\w+): \w+ = (-?\w+);", RAW, re.M)
STRUCTS = re.findall(r"^pub struct (\w+) \{(.*?)\}", RAW, re.M | re.S)
FUNCTIONS = re.findall(r"^    fn (\w+)\((.*?)\)\s+-> ([^;]+);", RAW, re.M | re.S)


def from_nvidia(pattern):
    """A file of the wheels that a CUDA build of torch depends on."""
    spec = find_spec("nvidia")
    roots = spec.submodule_search_locations if spec else []
    found = [path for root in roots for path in Path(root).glob(pattern)]
    return found[0] if found else pytest.skip(f"no NVIDIA wheel here has {pattern}")


def in_c(rust):
    if rust.startswith("*mut "):
        return f"{in_c(rust[5:])} *"
    if rust.startswith("*const "):
        return f"{in_c(rust[7:])} const *"
    if array := re.fullmatch(r"\[(\w+); (\d+)\]", rust):
        return f"__typeof__({in_c(array[1])}[{array[2]}])"
    return C_TYPES.get(rust, rust)


def claims():
    """C that compiles only if each declaration agrees with the headers."""
    for name, rust in ALIASES:
        ours = f"({in_c(rust)})0"
        yield f"HOLDS(sizeof({name}) == sizeof({ours}));"
        yield f"HOLDS(__builtin_classify_type(({name})0) == __builtin_classify_type({ours}));"
    for name, value in CONSTANTS:
        yield f"HOLDS((long){name} == {value}L);"
    for name, body in STRUCTS:
        fields = re.findall(r"pub (?:r#)?(\w+): (.+),", body)
        members = " ".join(f"{in_c(rust)} {field};" for field, rust in fields)
        yield f"typedef struct {{ {members} }} our_{name};"
        # A struct that tells its own size may grow.
        relation = ">=" if fields[0][0] == "size" else "=="
        yield f"HOLDS(sizeof({name}) {relation} sizeof(our_{name}));"
        yield f"HOLDS(_Alignof({name}) == _Alignof(our_{name}));"
        for field, _ in fields:
            yield f"HOLDS(offsetof({name}, {field}) == offsetof(our_{name}, {field}));"
    for name, arguments, result in FUNCTIONS:
        types = [in_c(rust.strip()) for rust in re.findall(r"\w+: ([^,]+)", arguments)]
        ours = f"{in_c(result)} ({', '.join(types) or 'void'})"
        yield f"HOLDS(__builtin_types_compatible_p(__typeof__({name}), {ours}));"
        # The header turns the name of an outdated symbol into that of its successor.
        yield f"#ifdef {name}\n#error {name} is outdated\n#endif"


def compile_against_headers(lines, folder):
    # nccl.h wants the runtime's headers for two handle types.
    (folder / "cuda_fp16.h").touch()
    (folder / "cuda_runtime.h").write_text(
        "#include <cuda.h>\ntypedef CUstream cudaStream_t;\ntypedef CUevent cudaEvent_t;\n"
    )
    headers = [from_nvidia("nccl/include/nccl.h"), from_nvidia("*/include/cuda.h")]
    includes = [f"-I{path}" for path in (folder, *(header.parent for header in headers))]
    prelude = ["#include <stddef.h>", "#include <nccl.h>", "#define HOLDS(x) _Static_assert(x, #x)"]
    # Older headers have it only inside the config's initializer.
    prelude.append("#ifndef NCCL_API_MAGIC\n#define NCCL_API_MAGIC 0xcafebeef\n#endif")
    command = ["cc", "-fsyntax-only", "-w", "-xc", *includes, "-"]
    return subprocess.run(command, input="\n".join(prelude + lines), capture_output=True, text=True)


def test_every_declaration_is_read():
    assert len(FUNCTIONS) == len(re.findall(r"\bfn (?:cu|nccl)", RAW)) > 40
    assert len(ALIASES) == RAW.count("pub type ")
    assert len(CONSTANTS) == RAW.count("pub const ")
    assert len(STRUCTS) == RAW.count("#[repr(C)]")


def test_declarations_agree_with_the_headers(tmp_path):
    compiled = compile_against_headers(list(claims()), tmp_path)
    assert compiled.returncode == 0, compiled.stderr


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("ncclBfloat16 == 9", "ncclBfloat16 == 6"),
        ("char[128]", "char[64]"),
        ("int type; int id;", "int id; int type;"),
        ("ncclUniqueId, int,", "ncclUniqueId *, int,"),
        ("cuStreamDestroy_v2", "cuStreamDestroy"),
    ],
)
def test_a_wrong_declaration_is_caught(tmp_path, right, wrong):
    lines = [line.replace(right, wrong) for line in claims()]
    assert compile_against_headers(lines, tmp_path).returncode != 0


def test_the_real_nccl_has_every_symbol_and_answers_without_a_gpu():
    nccl = ctypes.CDLL(str(from_nvidia("nccl/lib/libnccl.so.2")))
    wanted = [name for name, _, _ in FUNCTIONS if name.startswith("nccl")]
    assert [name for name in wanted if not hasattr(nccl, name)] == []

    version = ctypes.c_int()
    assert nccl.ncclGetVersion(ctypes.byref(version)) == 0
    header = from_nvidia("nccl/include/nccl.h").read_text()
    assert f"#define NCCL_VERSION_CODE {version.value}\n" in header

    nccl.ncclGetErrorString.restype = nccl.ncclGetLastError.restype = ctypes.c_char_p
    assert b"in progress" in nccl.ncclGetErrorString(int(dict(CONSTANTS)["ncclInProgress"]))
    assert nccl.ncclGetLastError(None) is not None


def test_nvidias_compiler_takes_the_kernel():
    linker = ctypes.CDLL(str(from_nvidia("*/lib/libnvJitLink.so.*")))
    source = (FFI / "strided.ptx").read_bytes() + b"\0"
    handle, options, ptx = ctypes.c_void_p(), (ctypes.c_char_p * 1)(b"-arch=sm_80"), 2
    assert linker.nvJitLinkCreate(ctypes.byref(handle), 1, options) == 0
    assert linker.nvJitLinkAddData(handle, ptx, source, ctypes.c_size_t(len(source)), b"") == 0
    assert linker.nvJitLinkComplete(handle) == 0
    assert linker.nvJitLinkDestroy(ctypes.byref(handle)) == 0
