"""The manual's code runs, its links lead somewhere, and its tables are complete."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import ringlet
from harness import FORK, eventually, run_processes
from ports import vacant_port
from ringlet._options import known_variables

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FLAGS = re.M | re.S
BLOCKS = {
    f"{path.stem}-{number}": code
    for path, text in PAGES.items()
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", text, FLAGS), 1)
}
TESTS = [name for name, code in BLOCKS.items() if re.search(r"^def test_", code, re.M)]
LIKE_PYTHON = re.compile(r"^ *(import \w|from \S+ import |def \w+\(|(dist|ringlet)\.\w+\()", re.M)


@pytest.mark.parametrize("block", [name for name in BLOCKS if name not in TESTS])
def test_code_runs_on_two_ranks(block, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(BLOCKS[block])
    port = vacant_port()

    def main(rank):
        os.chdir(tmp_path)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        runpy.run_path(str(script), run_name="__main__")

    run_processes(2, main)


@pytest.mark.parametrize("block", TESTS)
def test_tests_pass(block, tmp_path):
    file = tmp_path / "test_block.py"
    file.write_text(BLOCKS[block])
    [status] = run_processes(1, lambda _: pytest.main([str(file), f"--rootdir={tmp_path}"]))
    assert status == pytest.ExitCode.OK


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_python_escapes_being_run(page):
    for opening, code in re.findall(
        r"^( *(?:```|~~~).*?)\n(.*?)^ *(?:```|~~~)", PAGES[page], FLAGS
    ):
        assert opening in ("```python", "```sh", "```text")
        assert opening == "```python" or not LIKE_PYTHON.search(code), code


def test_the_stuck_example_gets_the_verdict_in_the_readme():
    port = vacant_port()

    def main(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="3")
        os.environ.update(RANK=str(rank))
        runpy.run_path(str(ROOT / "examples/stuck.py"))

    ranks = [FORK.Process(target=main, args=(rank,)) for rank in range(3)]
    [place] = re.findall(r"it is in no call.*", PAGES[ROOT / "README.md"])

    def is_as_shown():
        ask = [sys.executable, "-m", "ringlet", "status", f"--pid={ranks[0].pid}"]
        said = subprocess.run(ask, capture_output=True, text=True).stdout
        return said.startswith("rank 1 ") and "holds up 2 ranks" in said and place in said

    for rank in ranks:
        rank.start()
    try:
        eventually(is_as_shown, limit=60)
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", PAGES[page], re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", text, flags=FLAGS)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"


def test_the_source_names_only_pages_that_exist():
    sources = [*ROOT.glob("crates/*/src/**/*.rs"), *ROOT.glob("python/**/*.py")]
    named = {page for path in sources for page in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named
    assert {ROOT / page for page in named} <= PAGES.keys()


def test_every_page_setting_and_public_name_is_listed():
    for page in PAGES.keys() - {ROOT / "README.md"}:
        assert f"docs/{page.name}" in PAGES[ROOT / "README.md"]
    for variable in known_variables():
        assert f"`{variable}`" in PAGES[ROOT / "docs/settings.md"]
    for name in dir(ringlet):
        assert f"ringlet.{name}" in PAGES[ROOT / "docs/api.md"]
