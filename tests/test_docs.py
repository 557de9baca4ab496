"""The README and the manual: their Python runs and prints what they show, and their links lead.

A page's Python blocks run in order, as a notebook's cells. If the next block is marked `output`,
it is what the Python prints, with `...` for whatever is left out.
"""

import doctest
import gzip
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpuflow_workers.support.settings import SETTINGS

ROOT = Path(__file__).parents[1]
README, MANUAL = ROOT / "README.md", sorted({*ROOT.glob("docs/*.md")} - {ROOT / "docs/index.md"})
BLOCK = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.M)
LINK = re.compile(r"\[([^\[\]]*)\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)")
END_OF_CELL = "\f"
# A main module with no file, so that workers do not import it and run the page again.
AS_NOTEBOOK = "exec(compile(open('page.py').read(), 'page.py', 'exec'))"
READERS_FILES = {
    "flights.csv": "origin,destination,count\nOSL,CPH,12\nCPH,OSL,11\nCPH,LHR,9\n",
    "links/part-0.csv": "1,2\n2,3\n",
    "2023.csv.gz": "from,to\nann,bob\n",
    "2024/january.csv": "from,to\nbob,cy\n",
}


def cells(page):
    """Each Python block, with the output that the page shows for it, or None."""
    found = []
    for kind, text in BLOCK.findall(page.read_text()):
        if kind == "python":
            found.append((text, None))
        elif kind.endswith(" output"):
            code, shown = found.pop()
            assert shown is None, f"{page.name} shows two outputs of one block"
            found.append((code, text))
    return found


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def case(page):
    starts_workers = any("workers=" in code for code, _ in cells(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.alone] if starts_workers else [])


@pytest.fixture
def readers_folder(tmp_path):
    for name, text in READERS_FILES.items():
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return tmp_path


@pytest.mark.parametrize("page", [case(page) for page in (README, *MANUAL) if cells(page)])
def test_examples_run_and_print_what_is_shown(page, readers_folder):
    script = "import numpy as np\nimport gpuflow as gf\n"
    script += "".join(f"{code}print(end={END_OF_CELL!r})\n" for code, _ in cells(page))
    (readers_folder / "page.py").write_text(script)
    command = [sys.executable, "-c", AS_NOTEBOOK]
    run = subprocess.run(command, cwd=readers_folder, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")

    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    for (_, shown), printed in zip(cells(page), run.stdout.split(END_OF_CELL)[:-1], strict=True):
        if shown and not doctest.OutputChecker().check_output(shown, printed, flags):
            pytest.fail(f"{page.name} shows\n{shown}\nbut its code prints\n{printed}")


def leads_somewhere(page, text, target, anchor):
    """A link to a module whose text is a `name` must find that function or class there."""
    path = page.parent / target if target else page
    if not path.exists():
        return False
    if path.suffix == ".py" and (name := re.fullmatch(r"`(\w+)`", text)):
        return bool(re.search(rf"\b(def|class) {name[1]}\b", path.read_text()))
    return not anchor or anchor in anchors(path)


@pytest.mark.parametrize("page", [README, *MANUAL], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert [link for link in LINK.findall(prose(page)) if not leads_somewhere(page, *link)] == []


def test_the_readme_lists_every_page():
    index = prose(README).partition("## Documentation")[2]
    assert set(MANUAL) <= {ROOT / target for _, target, _ in LINK.findall(index)}


def test_the_table_of_settings_is_those_that_are_read():
    listed = re.findall(r"^\| `(gpuflow\.[\w.-]+)`", prose(ROOT / "docs/configuration.md"), re.M)
    assert sorted(listed) == sorted(SETTINGS)
