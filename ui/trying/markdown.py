"""Draws a model's reply as Markdown that can neither run anything nor make the browser fetch anything."""

import re
from functools import lru_cache
from typing import Any

from markdown_it import MarkdownIt

_SAFE_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)


class _SafeMarkdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Allow whole web and mail addresses only. Any other link, even one into this app, stays text."""
        return bool(_SAFE_ADDRESS.match(url))


def _link_open(renderer: Any, tokens: Any, index: int, options: Any, env: Any) -> str:
    """Have a link open in a new tab that knows nothing of this one, and show where it really leads."""
    link = tokens[index]
    link.attrs |= {"title": link.attrs["href"], "target": "_blank", "rel": "noopener noreferrer nofollow"}
    return str(renderer.renderToken(tokens, index, options, env))


# Raw HTML stays text, and an image becomes a link to it.
_MARKDOWN = _SafeMarkdown("js-default", {"html": False, "breaks": True}).disable("image")
_MARKDOWN.add_render_rule("link_open", _link_open)


@lru_cache(maxsize=1024)  # every reply of a chat is drawn again at each token
def safe_html(text: str) -> str:
    return str(_MARKDOWN.render(text))
