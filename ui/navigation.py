"""The button that ends each tab."""

import gradio as gr


def next_step(label: str, tab: str, visible: bool = True) -> gr.Button:
    return go_to(gr.Button(f"Next: {label}", variant="primary", visible=visible, elem_classes="next-step"), tab)


def go_to(button: gr.Button, tab: str) -> gr.Button:
    button.click(None, js=opening(tab))
    return button


def opening(tab: str) -> str:
    """JavaScript that clicks the tab, which is instant however busy the computer is."""
    return f"() => document.querySelector('[role=tab][data-tab-id={tab}]').click()"
