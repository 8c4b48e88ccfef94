"""The manual's code runs, its links lead somewhere, and its tables are complete."""

import os
import re
import runpy
from pathlib import Path

import pytest

import ringlet
from harness import run_processes
from ports import vacant_port
from ringlet._options import known_variables

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCKS = {
    f"{path.stem}-{number}": code
    for path, text in PAGES.items()
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S), 1)
}


@pytest.mark.parametrize("block", BLOCKS)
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


def anchors(page):
    headings = re.findall(r"^#+ (.*)", PAGES[page], re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", text, flags=re.M | re.S)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"


def test_every_page_setting_and_public_name_is_listed():
    for page in PAGES.keys() - {ROOT / "README.md"}:
        assert f"docs/{page.name}" in PAGES[ROOT / "README.md"]
    for variable in known_variables():
        assert f"`{variable}`" in PAGES[ROOT / "docs/settings.md"]
    for name in dir(ringlet):
        assert f"ringlet.{name}" in PAGES[ROOT / "docs/api.md"]
