"""The button that ends each tab."""

import gradio as gr


def next_step(label: str, tab: str, visible: bool = True) -> gr.Button:
    """Clicks the tab in the browser, which is instant however busy the computer is."""
    button = gr.Button(f"Next: {label}", variant="primary", visible=visible, elem_classes="next-step")
    button.click(None, js=f"() => document.querySelector('[role=tab][data-tab-id={tab}]').click()")
    return button
