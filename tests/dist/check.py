"""Installs what `nox -s dist` has built, as a user would, and runs the main example with each.

    python tests/dist/check.py WHEEL SDIST

Each goes into a new environment outside the checkout, and so does the last commit, through git. uv
links torch into each from its cache. The two source builds are unoptimised and share their
dependencies' build: they show that nothing is missing, and only the wheel is shipped.
"""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

ROOT = Path(__file__).parents[2]
MODULE = "ringlet/_core.abi3.so"
SYSTEM_LIBRARIES = re.compile(r"(lib(c|dl|gcc_s|m|pthread|rt|util)|ld-linux[\w-]*)\.so\.\d+")


def require(condition, complaint):
    if not condition:
        raise SystemExit(f"dist: {complaint}")


def check_wheel(path):
    require(re.search(r"-cp311-abi3-manylinux_2_28_", path.name), f"{path.name} has the wrong tag")
    with zipfile.ZipFile(path) as wheel:
        names = set(wheel.namelist())
        module = ELFFile(io.BytesIO(wheel.read(MODULE)))
    sources = {str(p.relative_to(ROOT / "python")) for p in ROOT.glob("python/**/*.py")}
    expected = {*sources, MODULE, "ringlet/py.typed", "ringlet/_core.pyi"}
    shipped = {name for name in names if ".dist-info/" not in name}
    require(shipped == expected, f"the wheel lacks or should not have {sorted(shipped ^ expected)}")
    needed = [tag.needed for tag in module.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")]
    require(all(map(SYSTEM_LIBRARIES.fullmatch, needed)), f"the module links {needed}")
    exported = (symbol.name for symbol in module.get_section_by_name(".dynsym").iter_symbols())
    foreign = [name for name in exported if re.match(r"cu[A-Z]|cuda|nccl|_ZN(2at|3c10)", name)]
    require(not foreign, f"the module has or needs {foreign}")


def check_sdist(path):
    with tarfile.open(path) as sdist:
        names = [name.partition("/")[2] for name in sdist.getnames()]
    require("Cargo.lock" in names, "the sdist lacks Cargo.lock")
    stowaways = [name for name in names if re.search(r"fake-cuda/|\.so$", name)]
    require(not stowaways, f"the sdist should not have {stowaways}")


def check_refusal():
    """The refusal comes from a build script, so the target's standard library need not be here."""
    command = ["cargo", "check", "--keep-going", "-p", "ringlet-work", "--target-dir=target/dist"]
    for target in ("aarch64-apple-darwin", "i686-unknown-linux-gnu", "s390x-unknown-linux-gnu"):
        build = subprocess.run([*command, "--target", target], cwd=ROOT, capture_output=True)
        require(b"only on 64-bit little-endian" in build.stderr, f"{target} is not refused")


def install_and_run(source, folder, variables):
    """`folder` is an empty one."""
    print(f"dist: pip install {source}", flush=True)

    def run(*command):
        status = subprocess.run(command, cwd=folder, env=variables).returncode
        require(status == 0, f"`{' '.join(map(str, command))}` failed")

    python, uv = folder / "env/bin/python", (sys.executable, "-m", "uv", "--quiet")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    run(*uv, "venv", "--seed", "--python", sys.executable, "env")
    run(*uv, "pip", "install", "--link-mode=symlink", "--python", python, *project["dependencies"])
    run(python, "-m", "pip", "install", "--quiet", "--no-cache-dir", source)
    example = shutil.copy(ROOT / "examples/train_ddp.py", folder)
    local = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
    run(folder / "env/bin/torchrun", *local, example)
    run(folder / "env/bin/ringlet", "doctor")


def main(wheel, sdist):
    check_wheel(wheel)
    check_sdist(sdist)
    check_refusal()
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "RINGLET_"))}
    folders = clean["PATH"].split(os.pathsep)
    no_rust = os.pathsep.join(f for f in folders if not shutil.which("cargo", path=f))
    with tempfile.TemporaryDirectory(prefix="ringlet-dist-") as scratch:
        building = clean | {
            "CARGO_TARGET_DIR": f"{scratch}/target",
            "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
            "CARGO_PROFILE_RELEASE_LTO": "off",
        }
        # A fresh clone's files are newer than the sdist's build, so Cargo reuses none of ours.
        for source, variables in [
            (wheel, clean | {"PATH": no_rust}),
            (sdist, building),
            (f"git+{ROOT.as_uri()}", building),
        ]:
            install_and_run(source, Path(tempfile.mkdtemp(dir=scratch)), variables)
    print("dist: the wheel, the sdist and the last commit each install and run the example")


if __name__ == "__main__":
    main(*(Path(path).absolute() for path in sys.argv[1:]))
