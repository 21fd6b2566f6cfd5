"""Reads the manual as a Markdown renderer does, so that its examples can be run."""

import re
from collections import Counter

from markdown_it import MarkdownIt

from tests.support.server import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text("utf-8"))


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def blocks(page, *languages):
    """The page's fenced code in those languages, in order."""
    return [t.content for t in _tokens(page) if t.type == "fence" and t.info in languages]


def code_spans(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def local_links(page):
    """Each link or image that stays in the repository, as its file and its anchor."""
    for token in _inline(page):
        address = token.attrGet("href") or token.attrGet("src")
        if address and "://" not in address:
            path, _, anchor = address.partition("#")
            yield ((ROOT / page).parent / path).resolve() if path else ROOT / page, anchor


def anchors(page):
    """The anchors that GitHub gives the page's headings. It numbers those that repeat."""
    tokens, seen = _tokens(page), Counter()
    for i, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[i + 1].children)
            anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1
