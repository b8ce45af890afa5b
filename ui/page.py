"""Assembles the page from its five tabs, each of which leads to the next."""

from collections.abc import Callable

import gradio as gr
from trickletune.ui.data.tab import DataTab
from trickletune.ui.estimate.tab import EstimateTab
from trickletune.ui.follower import Follower
from trickletune.ui.form import Form
from trickletune.ui.hardware.tab import HardwareTab
from trickletune.ui.masthead import build_masthead
from trickletune.ui.navigation import next_step
from trickletune.ui.remembering import remember_choices
from trickletune.ui.train.tab import TrainTab
from trickletune.ui.try_tab import TryTab

_DAY_S = 24 * 3600


def build_page(on_quit: Callable[[], None]) -> gr.Blocks:
    """Build the app's page.

    Every tab creates its widgets first and connects its handlers afterwards, because a handler takes the whole form as
    its input, including the widgets of later tabs.
    """
    form, follower = Form(), Follower()
    page = gr.Blocks(title="Trickletune", analytics_enabled=False, delete_cache=(_DAY_S, 7 * _DAY_S))
    with page:
        build_masthead(follower, on_quit)
        with gr.Tabs(elem_id="tabs") as tabs:
            with gr.Tab("Hardware", id="hardware") as hardware_tab:
                hardware = HardwareTab(follower)
                next_step("choose a model", "estimate")
            with gr.Tab("Estimate", id="estimate") as estimate_tab:
                estimate = EstimateTab(form)
                next_step("choose the data", "data")
            with gr.Tab("Data", id="data") as data_tab:
                data = DataTab(form)
                next_step("train", "train")
            with gr.Tab("Train", id="train") as train_tab:
                train = TrainTab(form, follower)
            with gr.Tab("Try", id="try") as try_tab:
                try_out = TryTab(follower)
        hardware.connect(page, tabs, hardware_tab)
        estimate.connect(estimate_tab)
        data.connect(data_tab)
        train.connect(train_tab)
        try_out.connect(try_tab)
        remember_choices(form, page)
    return page
