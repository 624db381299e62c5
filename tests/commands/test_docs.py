import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_generated_reference_is_current():
    for path, text in runpy.run_path(str(ROOT / "docs/make_reference.py"))["pages"]().items():
        assert path.read_text() == text, "run `make generate`"


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if str(page.relative_to(ROOT)) not in readme] == []


def test_the_manual_names_only_metrics_that_exist():
    reference = (ROOT / "docs/reference/metrics.md").read_text()
    packages = {path.name for path in ROOT.glob("*/kvroute_*")}
    for page in PAGES:
        # The mocker's own metrics are not in the reference.
        for name in set(re.findall(r"\bkvroute_(?!mocker_)\w+", page.read_text())) - packages:
            assert name in reference, f"{page.name} names {name}"
