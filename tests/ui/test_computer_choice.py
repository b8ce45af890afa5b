"""The Computer choice is a setting, and only the boxes that are shown count towards it."""

import gradio as gr
import pytest
from playwright.sync_api import expect
from trickletune.engine.errors import UserError
from trickletune.engine.projects.registry import create_project
from trickletune.engine.settings import Settings
from trickletune.ui.estimate.computers import THIS_COMPUTER, TYPED_COMPUTER, ComputerChoice
from trickletune.ui.form import Form

from tests.support.browser import open_page, pick, reload, running_app, type_in
from tests.support.slow_tier import CHAT, EXPORT, PRODUCT, READERS, RUN_FOLDER, TRAINER
from tests.support.waiting import wait_until

CARD, MAC = "GeForce RTX 3060, 12 GiB", "Mac M2, 16 GiB"


@pytest.fixture
def form_and_widgets():
    with gr.Blocks():
        form = Form()
        form.bind("model", gr.Textbox("org/model"))
        choice = ComputerChoice(form, local=True)
        choice.build_details()
    return form, choice.widgets


def chosen(form, widgets, **changes):
    values = {widget: widget.value for widget in form.widgets}
    return form.settings(values | {widgets[name]: value for name, value in changes.items()}).computer


@pytest.mark.parametrize(
    ("computer", "shown"),
    [
        (None, set()),
        (MAC, set()),
        (CARD, {"ram"}),
        (f"{CARD}, 16 GiB of RAM", {"ram"}),
        ("AMD card, 20 GiB, 50.5 TFLOPS, 64 GiB of RAM", {"kind", "memory", "ram", "tflops"}),
        ("Processor only, 16 GiB, 1 TFLOPS", {"kind", "memory", "tflops"}),
    ],
)
def test_a_form_filled_from_settings_shows_the_right_boxes_and_gives_them_back(form_and_widgets, computer, shown):
    form, widgets = form_and_widgets
    filled = form.values(Settings(model="org/model", computer=computer))
    boxes = {name: filled[widget] for name, widget in widgets.items() if name != "computer"}
    assert {name for name, box in boxes.items() if box["visible"]} == shown
    held = {name: box["value"] if name in shown else -1 for name, box in boxes.items()}
    assert chosen(form, widgets, computer=filled[widgets["computer"]], **held) == computer


def test_an_emptied_box_is_named_unless_it_is_the_ram(form_and_widgets):
    assert chosen(*form_and_widgets, computer=CARD, ram=None) == CARD
    with pytest.raises(UserError, match=r"^The computer's memory in GiB is empty\. It must be a number from 1 to 4096"):
        chosen(*form_and_widgets, computer=TYPED_COMPUTER, memory=None)


def test_a_project_whose_computer_is_not_known_still_fills_the_form(form_and_widgets):
    form, widgets = form_and_widgets
    assert form.values(Settings(model="org/model", computer="Abacus"))[widgets["computer"]] == THIS_COMPUTER


@pytest.mark.slow(inputs=PRODUCT, ignores=TRAINER + READERS + RUN_FOLDER + CHAT + EXPORT)
def test_the_choice_and_its_boxes_come_back_with_the_project():
    project = create_project("Elsewhere", settings=Settings(model="Qwen/Qwen3-8B"))

    def wait_until_saved(computer):
        wait_until(lambda: project.settings.computer == computer, f"the project to hold {computer}")

    with running_app() as (address, _), open_page(f"{address}?project={project.id}&tab=estimate") as page:
        ram, tflops = page.get_by_label("RAM beside the card"), page.get_by_label("TFLOPS")
        expect(page.locator("#estimate")).to_contain_text("GiB")
        expect(ram).to_be_hidden()
        pick(page, "Computer", CARD)
        wait_until_saved(CARD)
        type_in(ram, "16")
        wait_until_saved(f"{CARD}, 16 GiB of RAM")

        reload(page, f"{address}?project={project.id}&tab=data")
        page.get_by_role("tab", name="Estimate").click()
        expect(page.locator("#needs")).to_contain_text("from a data sheet")
        expect(ram).to_have_value("16")
        expect(tflops).to_be_hidden()
        type_in(ram, "-5")
        expect(page.locator("#estimate")).to_contain_text("RAM in GiB must be")
        pick(page, "Computer", TYPED_COMPUTER)
        pick(page, "Kind", "Mac")
        wait_until_saved("Mac, 8 GiB, 25 TFLOPS")
        expect(ram).to_be_hidden()
        pick(page, "Computer", THIS_COMPUTER)
        wait_until_saved(None)
        expect(tflops).to_be_hidden()
