"""Installs what nox has built in new environments outside the checkout, and runs the main example.

    python tests/dist/check.py WHEEL          # nox -s wheel
    python tests/dist/check.py WHEEL SDIST    # nox -s dist

A wheel alone is one for this machine. Its environment links to every package of the present one but
ringlet, so nothing is fetched or compiled.

With an sdist, they are a release. Each gets an environment, and so does the last commit, through
git. uv links torch into each from its cache. The two source builds are unoptimised and share their
dependencies' build: they show that nothing is missing, and only the wheel is shipped.
"""

import io
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
MODULE = "ringlet/_core.abi3.so"
SYSTEM_LIBRARIES = re.compile(r"(lib(c|dl|gcc_s|m|pthread|rt|util)|ld-linux[\w-]*)\.so\.\d+")


def require(condition, complaint):
    if not condition:
        raise SystemExit(f"dist: {complaint}")


def check_contents(path):
    with zipfile.ZipFile(path) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = {str(p.relative_to(ROOT / "python")) for p in ROOT.glob("python/**/*.py")}
    expected = {*sources, MODULE, "ringlet/py.typed", "ringlet/_core.pyi"}
    require(shipped == expected, f"the wheel lacks or should not have {sorted(shipped ^ expected)}")


def check_portable(path):
    from elftools.elf.elffile import ELFFile  # only `nox -s dist` installs it

    require(re.search(r"-cp311-abi3-manylinux_2_28_", path.name), f"{path.name} has the wrong tag")
    with zipfile.ZipFile(path) as wheel:
        module = ELFFile(io.BytesIO(wheel.read(MODULE)))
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


def run(folder, variables, *command):
    status = subprocess.run(command, cwd=folder, env=variables).returncode
    require(status == 0, f"`{' '.join(map(str, command))}` failed")


def clean_variables():
    return {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "RINGLET_"))}


def run_example(folder, variables):
    """Runs it with the environment in `folder`, once that is seen to have a ringlet of its own."""
    python = folder / "env/bin/python"
    locate = (python, "-c", "import ringlet._core; print(ringlet._core.__file__, end='')")
    module = Path(subprocess.check_output(locate, cwd=folder, env=variables, text=True)).resolve()
    require(module.is_relative_to(folder.resolve()), f"ringlet comes from {module}")
    example = shutil.copy(ROOT / "examples/train_ddp.py", folder)
    local = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
    run(folder, variables, python, "-m", "torch.distributed.run", *local, example)


def install_and_run(source, folder, variables):
    """`folder` is an empty one."""
    print(f"dist: pip install {source}", flush=True)
    python, uv = folder / "env/bin/python", (sys.executable, "-m", "uv", "--quiet")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for command in [
        (*uv, "venv", "--seed", "--python", sys.executable, "env"),
        (*uv, "pip", "install", "--link-mode=symlink", "-p", python, *project["dependencies"]),
        (python, "-m", "pip", "install", "--quiet", "--no-cache-dir", source),
    ]:
        run(folder, variables, *command)
    run_example(folder, variables)
    run(folder, variables, folder / "env/bin/ringlet", "doctor")


def try_wheel(wheel):
    check_contents(wheel)
    with tempfile.TemporaryDirectory(prefix="ringlet-wheel-") as scratch:
        folder, variables = Path(scratch), clean_variables()
        venv.create(folder / "env", symlinks=True)
        [packages] = folder.glob("env/lib/*/site-packages")
        for package in Path(sysconfig.get_path("purelib")).iterdir():
            if not package.name.startswith("ringlet"):
                (packages / package.name).symlink_to(package)
        install = ("-m", "pip", "install", "--quiet", "--no-index", wheel)
        run(folder, variables, folder / "env/bin/python", *install)
        run_example(folder, variables)
        run(folder, variables, folder / "env/bin/ringlet", "--version")
    print("dist: the wheel installs and runs the example")


def try_release(wheel, sdist):
    check_contents(wheel)
    check_portable(wheel)
    check_sdist(sdist)
    check_refusal()
    clean = clean_variables()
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
    paths = [Path(path).absolute() for path in sys.argv[1:]]
    (try_wheel if len(paths) == 1 else try_release)(*paths)
