"""Lets the buttons that `markup` draws inside a list or a row of cards call a handler."""

import gradio as gr

_REPORT_CLICKS_JS = """element.addEventListener("click", (event) => {
    const button = event.target.closest("[data-action]");
    if (button && event.detail < 2) trigger("click", { ...button.dataset });  // a double click counts once
});"""


def clickable(elem_id: str, html: str = "") -> gr.HTML:
    """Create an HTML widget whose `click` event has the clicked button's `action` and `key`.

    A key comes from the page, so a handler looks it up among the things that it listed, and never joins it to a path.
    """
    return gr.HTML(html, js_on_load=_REPORT_CLICKS_JS, elem_id=elem_id)
