"""Every link in the manual leads somewhere, and every page can be found."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    """The file and the anchor of each link or image that stays in the repository."""
    for token in (child for each in parse(page) for child in each.children or ()):
        url = urlsplit(token.attrs.get("href") or token.attrs.get("src") or "")
        if not url.scheme and (url.path or url.fragment):
            yield (page.parent / unquote(url.path)).resolve() if url.path else page, unquote(url.fragment)


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens, seen = parse(page), Counter()
    for place, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(each.content for each in tokens[place + 1].children)
            anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    broken = [
        f"{target.relative_to(ROOT)}#{anchor}"
        for target, anchor in set(links(page))
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []
