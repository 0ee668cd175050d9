import re
import runpy
from pathlib import Path

import pytest
from backend_fixtures import import_optional

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(extract_code_blocks(page, "python"))
    if "import onnxruntime" in code:
        import_optional("onnxruntime")
    exec(code, {"__name__": "docs"})


def get_heading_anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in re.findall(r"]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in get_heading_anchors(target), link


def test_tutorial_quotes_match_source():
    files = (ROOT / "src" / "polymlp" / name for name in ("equations.py", "activations.py"))
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    quotes = extract_code_blocks(ROOT / "docs" / "tutorial.md", "py")
    assert len(quotes) == 5
    assert all(quote in source for quote in quotes)


def test_api_reference_is_up_to_date():
    page = runpy.run_path(ROOT / "docs" / "make_api.py")["render_page"]()
    assert page == (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), "run docs/make_api.py"
