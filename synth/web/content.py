"""Finds a page's own content among its menus, banners and footers, by HTML's conventions."""

import re

from selectolax.lexbor import LexborHTMLParser, LexborNode

_NEVER_TEXT = [
    *("script", "style", "template", "noscript", "svg", "iframe", "object", "select"),
    *("textarea", "dialog", "nav"),
]
_LANDMARKS = (
    "[hidden], [aria-hidden=true], [role=navigation], [role=banner], [role=contentinfo], "
    "[role=search], [role=complementary], :not(h1, h2, h3, h4, h5, h6, dt) > button"
)
_BOILERPLATE_NAME = re.compile(
    r"(?<![a-z])(nav(?:bar|igation|header|footer|box)?|menu|sidebar|breadcrumbs?|footer|cookies?"
    r"|pag(?:er|ination)|skip|share)(?![a-z])"
)
_PROSE_CHARS = 200


def own_content(tree: LexborHTMLParser) -> LexborNode | None:
    """The element with the page's main content. Menus and the like are removed from `tree`."""
    tree.strip_tags(_NEVER_TEXT)
    articles = tree.css("article")
    root = tree.css_first("main, [role=main]") or (articles[0] if len(articles) == 1 else tree.body)
    if root is None:
        return None
    is_whole_page = root.tag == "body"
    others = root.css("header, footer, aside, div, table, ul, p" if is_whole_page else "footer")
    for node in [*root.css(_LANDMARKS), *filter(_is_boilerplate, others)]:
        if node.mem_id != root.mem_id:
            node.decompose(recursive=False)
    return root


def _is_boilerplate(node: LexborNode) -> bool:
    names = f"{node.attrs.get('class') or ''} {node.id or ''}".lower()
    if node.tag not in ("header", "footer", "aside") and not _BOILERPLATE_NAME.search(names):
        return False
    if node.tag == "footer":
        return True
    # A wrapper of the whole page may be called "with-sidebar".
    has_prose = any(len(each.text()) > _PROSE_CHARS for each in node.css("p"))
    return not (has_prose or node.css_first("h1, pre"))
