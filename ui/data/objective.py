"""Builds the choice of how a run learns, with the rewards to tick, and proposes an objective that suits the data."""

from typing import Any

import gradio as gr
from trickletune.engine.data.report import Report
from trickletune.engine.objective_traits import DPO, GRPO, KTO, OBJECTIVES, ORPO, SFT
from trickletune.engine.settings import Settings, comma_separated
from trickletune.ui import markup
from trickletune.ui.events import Page
from trickletune.ui.form import Form, parse_setting

CHOOSE = "objective"
"""The action of a button beside the verdict whose key is an objective's name."""

_WAYS = {
    SFT: ("Copy the answers", "It learns to write what your examples say. This is the usual way (SFT)."),
    DPO: (
        "Prefer the better answer",
        "Each question has a better and a worse answer, and it leans to the better (DPO).",
    ),
    ORPO: ("Copy and prefer", "It copies the better answer and avoids the worse, for a model new to the job (ORPO)."),
    KTO: ("Thumbs up and down", "Each answer is marked good or bad, and they need not come in pairs (KTO)."),
    GRPO: ("Earn rewards", "It tries several replies to each question, and learns from those that earn most (GRPO)."),
}
_REWARDS = {
    "number": "The right final number",
    "label": "The right label",
    "json": "Valid JSON",
    "pattern": "A pattern",
    "length": "A length",
}
_REWARD_HELP = "It must earn something by chance at first, so say what you want in the questions or the system prompt."
_PARAMETERS = {
    "json": ("reward_keys", "With these keys", "any, or such as: event, day"),
    "pattern": ("reward_pattern", "Pattern (regular expression)", "such as: ^Dear .*"),
    "length": ("reward_words", "About so many words", "such as: 20"),
}
"""For each reward that has one, its setting, and that box's label and placeholder."""


class ObjectiveChoice:
    """An accordion that stays closed while the run only copies its examples."""

    def __init__(self, form: Form) -> None:
        with gr.Accordion(_title(SFT.name), open=False, elem_id="objective") as self._section:
            self.radio = gr.Radio(
                [(label, traits.name) for traits, (label, _) in _WAYS.items()],
                value=SFT.name,
                label="How should it learn?",
                info=_WAYS[SFT][1],
            )
            self._rewards = gr.CheckboxGroup(
                [(label, name) for name, label in _REWARDS.items()],
                value=[],
                label="What earns a reward?",
                info=_REWARD_HELP,
                visible=False,
            )
            with gr.Row():
                self._boxes = {
                    reward: gr.Textbox(
                        "", label=label, placeholder=hint, max_lines=1, visible=False, elem_id=f"setting-{name}"
                    )
                    for reward, (name, label, hint) in _PARAMETERS.items()
                }
        form.bind("objective", self.radio)
        form.bind_together(
            "reward",
            [self._rewards],
            lambda ticked, objective: ",".join(_in_force(objective, ticked)) or None,
            lambda names: [[name for name in comma_separated(names) if name in _REWARDS]],
            context=[self.radio],
        )
        for reward in _PARAMETERS:
            self._bind_parameter(form, reward)

    def _bind_parameter(self, form: Form, reward: str) -> None:
        """Bind a reward's box. While it is hidden it counts as empty, so that nothing unseen can be refused."""
        name = _PARAMETERS[reward][0]

        def read(typed: str, objective: str, ticked: list[str]) -> Any:
            return parse_setting(name, typed) if reward in _in_force(objective, ticked) else None

        context = [self.radio, self._rewards]
        form.bind_together(name, [self._boxes[reward]], read, lambda value: [str(value or "")], context)

    def connect(self, verdict: gr.HTML) -> list[Any]:
        """Connect the handlers, and return the events after which the data must be read anew."""

        def choose(clicked: gr.EventData) -> Any:
            return clicked.key if clicked.action == CHOOSE and clicked.key in OBJECTIVES else gr.skip()

        verdict.click(choose, outputs=self.radio, show_progress="hidden")
        gr.on(
            [self.radio.change, self._rewards.change],
            self._draw,
            [self.radio, self._rewards],
            [self._section, self.radio, self._rewards, *self._boxes.values()],
            trigger_mode="always_last",
            show_progress="hidden",
        )
        return [self.radio.change, self._rewards.change, *(box.blur for box in self._boxes.values())]

    def _draw(self, objective: str, ticked: list[str]) -> Page:
        traits = OBJECTIVES[objective]
        return {
            self._section: gr.update(label=_title(objective)) | ({} if traits.imitates else {"open": True}),
            self.radio: gr.update(info=_WAYS[traits][1]),
            self._rewards: gr.update(visible=traits.generates),
        } | {box: gr.update(visible=name in _in_force(objective, ticked)) for name, box in self._boxes.items()}


def _in_force(objective: str, ticked: list[str]) -> list[str]:
    return [name for name in _REWARDS if name in ticked and OBJECTIVES[objective].generates]


def _title(objective: str) -> str:
    return f"How it learns: {_WAYS[OBJECTIVES[objective]][0].lower()}"


def way_text(settings: Settings) -> str:
    """Say how a run will learn, unless that is in the usual way."""
    traits = settings.objective_traits
    if traits.imitates:
        return ""
    rewards = ", ".join(_REWARDS.get(name, name) for name in settings.rewards) if traits.generates else ""
    return f"{_WAYS[traits][1]} {rewards and f'Rewarded: {rewards}.'}".strip()


def proposal(report: Report) -> str:
    """Offer the objective that would use feedback which the data has, and which is going unused."""
    if report.unused_feedback == "pairs":
        line = "These are pairs of a better and a worse answer, and only the better ones are being copied."
        return markup.offer(line, [markup.Button("Learn the preference", CHOOSE, DPO.name)], is_main=True)
    if report.unused_feedback == "verdicts":
        line = "The replies that are marked bad could teach it what to avoid."
        return markup.offer(line, [markup.Button("Learn from thumbs up and down", CHOOSE, KTO.name)])
    return ""


def way_back(settings: Settings) -> str:
    """Offer the usual objective, beside the refusal of data that may not suit the chosen one."""
    if settings.objective_traits.imitates:
        return ""
    return markup.offer("", [markup.Button("Copy the answers instead", CHOOSE, SFT.name)])
