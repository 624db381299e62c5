import re
import runpy
from functools import cache
from itertools import pairwise

from markdown_it import MarkdownIt

from support.manual import PAGES, ROOT

# About five minutes of reading, by `wc -w`. Tables and code are looked up more than read.
MAX_WORDS = 1100
MAX_WORDS_WITH_TABLES = 1300


@cache
def tokens(page):
    return MarkdownIt("js-default").parse(page.read_text())


def links(page):
    spans = (span for token in tokens(page) for span in token.children or ())
    return filter(None, (span.attrGet("href") or span.attrGet("src") for span in spans))


def anchors(page):
    """The names that GitHub gives the page's headings."""
    for opening, heading in pairwise(tokens(page)):
        if opening.type == "heading_open":
            title = "".join(span.content for span in heading.children)
            yield re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def is_too_long(page):
    lines = page.read_text().splitlines()
    words = [len(line.split()) for line in lines]
    tables = (token.map for token in tokens(page) if token.type in ("table_open", "fence"))
    in_tables = sum(sum(words[start:end]) for start, end in tables)
    return sum(words) > (MAX_WORDS_WITH_TABLES if in_tables > sum(words) / 2 else MAX_WORDS)


def test_the_generated_reference_is_current():
    for path, text in runpy.run_path(str(ROOT / "docs/make_reference.py"))["pages"]().items():
        assert path.read_text() == text, "run `make generate`"


def test_links_lead_to_a_file_and_a_heading():
    broken = [
        f"{page.relative_to(ROOT)}: {link}"
        for page in PAGES
        for link in links(page)
        if not link.startswith(("http://", "https://")) and not leads_somewhere(page, link)
    ]
    assert not broken, "\n".join(broken)


def test_each_written_page_reads_in_about_five_minutes():
    # Generated pages open with a comment that says so.
    written = [page for page in PAGES if not page.read_text().startswith("<!--")]
    assert [str(page.relative_to(ROOT)) for page in written if is_too_long(page)] == []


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
