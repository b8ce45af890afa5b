"""The button that ends each tab."""

import gradio as gr


def next_step(label: str, tab: str, visible: bool = True) -> gr.Button:
    return go_to(gr.Button(f"Next: {label}", variant="primary", visible=visible, elem_classes="next-step"), tab)


def go_to(button: gr.Button, tab: str) -> gr.Button:
    """Clicks the tab in the browser, which is instant however busy the computer is."""
    button.click(None, js=f"() => document.querySelector('[role=tab][data-tab-id={tab}]').click()")
    return button
