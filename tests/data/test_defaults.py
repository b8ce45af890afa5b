"""Checks what a run would be taught with default settings: its length limit, its prompt, its split and its replay."""

from dataclasses import replace

import numpy as np
import pytest
from trickletune.assets import ASSETS
from trickletune.engine.data.context import UsualContext
from trickletune.engine.data.encoder import load_encoder
from trickletune.engine.data.report import Report
from trickletune.engine.errors import UserError
from trickletune.engine.planning.estimate import exact_planner, planned_split, sides_text
from trickletune.engine.planning.length_limit import automatic_limit
from trickletune.engine.runs.examples import adopt_examples
from trickletune.engine.runs.folder import Run
from trickletune.engine.workers.verdicts import estimate

from benchmarks import lessons
from tests.support.commands import write_jsonl
from tests.support.data import exchange
from tests.support.exports import save_chat_model
from tests.support.models import streamed
from tests.support.slow_tier import CHAT, ENGINE, EXPORT, TRAINER
from trickletune import Settings

slow = pytest.mark.slow(inputs=(*ENGINE, "benchmarks/lessons.py"), ignores=TRAINER + CHAT + EXPORT)


def file_of(path, pairs):
    return write_jsonl(path, [exchange(*pair) for pair in pairs])


def test_facts_are_all_learned_and_repeated_and_a_voice_is_tested(chat_model, tmp_path):
    planner, store, _ = exact_planner(
        Settings(model=chat_model, data=file_of(tmp_path / "f.jsonl", lessons.facts(40).taught))
    )
    assert (planner.plan().settings.holdout, planner.plan().settings.epochs) == (0, 20)
    assert sides_text(planner, store).startswith("Examples learned: 40. None is kept aside")

    planner, store, _ = exact_planner(Settings(model=chat_model, data=ASSETS / "samples" / "captain.jsonl"))
    learned, tested = map(len, planned_split(planner, store))
    assert (learned + tested, tested >= 4, planner.plan().settings.epochs < 10) == (80, True, True)
    assert (
        sides_text(planner, store)
        == f"Examples learned: {learned}. Kept aside to be tested on, and not learned: {tested}."
    )


def context_of(systems):
    context, report = UsualContext(), Report()
    for row, system in enumerate(systems, 1):
        turns = exchange("Hi", "Ho")["messages"]
        context.add({"messages": [{"role": "system", "content": system}, *turns] if system else turns}, "", row)
    return context.settle(report)["system"], [finding.rows for finding in report.findings]


def test_the_dominant_system_prompt_is_used_and_the_odd_rows_are_named():
    assert context_of(["Be brief ", *["Be brief."] * 5, "Be brief", None]) == ("Be brief.", [[1, 7, 8]])
    assert context_of([None, None, "Be brief."]) == (None, [[3]])
    assert context_of([f"The order is {n}." for n in (*range(20), 0)]) == (None, [])


@pytest.fixture(scope="module")
def long_replies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    model = save_chat_model(folder / "model", max_position_embeddings=8192)
    data = file_of(folder / "long.jsonl", [(f"Story {n}", " ".join(["1234567"] * 290)) for n in range(12)])
    return Settings(model=model, data=data, device="cpu")


@slow
def test_long_replies_keep_their_stop_token_and_a_tight_budget_is_refused(long_replies):
    planner, store, summary = exact_planner(long_replies)
    assert store.lengths.min() > 2300
    assert {sample.ids[-1] for sample in store.read(range(12))} == {summary.stop_id}

    def least_gib(**changes):
        return replace(planner, settings=replace(planner.settings, memory_gib=0.01, **changes)).plan().peak_gib

    tight = estimate(replace(long_replies, memory_gib=(least_gib(seq_len=256) + least_gib()) / 2))
    assert (tight.fits, "The examples have up to 2," in tight.verdict) == (False, True)
    assert not any("seq_len" in remedy for remedy in tight.remedies)
    assert estimate(replace(long_replies, **tight.remedies[0])).fits


@slow
def test_examples_that_the_model_cannot_read_whole_are_refused_unless_a_limit_is_set(long_replies, chat_model):
    with pytest.raises(
        UserError, match=r"12 of 12 examples are longer than the 1,024 tokens.*a model that reads 3,072"
    ):
        estimate(replace(long_replies, model=chat_model))
    assert (
        "so the model will not learn where to stop"
        in estimate(replace(long_replies, model=chat_model, seq_len=512)).verdict
    )


@pytest.mark.parametrize(("room", "limit"), [(9000, 8192), (3000, 2048), (400, 384), (200, 8192)])
def test_the_limit_is_the_highest_that_fits_while_most_examples_stay_whole(room, limit):
    lengths = np.array([300] * 9 + [5000])
    assert automatic_limit(lengths, 5000, 8192, lambda each: min(each, 5000) <= room) == limit


@slow
def test_a_continued_run_replays_the_earlier_one_on_the_same_sides_except_what_is_corrected(chat_model, tmp_path):
    orders, old_hours = lessons.formats(60).taught, ("When do you open?", "At seven.")
    first = Settings(
        model=chat_model, data=file_of(tmp_path / "old.jsonl", [*orders, old_hours]), system_prompt="Be a clerk."
    )
    planner, store, _ = exact_planner(first)
    earlier = Run.create(replace(first, out=tmp_path / "earlier"))
    adopt_examples(earlier, store.folder, (held := planned_split(planner, store)[1]).tolist())
    streamed(chat_model).adapter.save(earlier.folder / "adapter", str(chat_model))
    (tmp_path / "old.jsonl").unlink()

    was_held = {orders[index] for index in held}
    twin = (f"Hi! {orders[held[0]][0]}", orders[held[0]][1])
    new = [*lessons.labels(60).taught, ("When do you open?", "At eight."), twin]
    second = Settings(
        model=chat_model, data=file_of(tmp_path / "new.jsonl", new), from_adapter=earlier.folder / "adapter", seed=9
    )
    planner, store, summary = exact_planner(second)
    pairs = [(details.prompt, details.answer) for details in store.details()]
    learned, tested = ({pairs[index] for index in side} for side in planned_split(planner, store))
    assert learned - set(new) == set(orders) - was_held
    assert twin in tested
    assert tested - set(new) == was_held - {orders[held[0]]}  # whose prompt the twin answers anew
    assert summary.shared["system"] == "Be a clerk."
    assert "Be a clerk." in load_encoder(chat_model).decode(store.read([0])[0].ids.tolist())
    assert len(exact_planner(replace(second, replay=False))[1]) == len(new)


@pytest.mark.parametrize(
    "others",
    [
        lessons.formats(150).taught,
        [(f"Tell me about {word}.", f"{word.upper()} " + "is a thing that we like " * 5) for word in ("rye", "oats")],
        [
            (f"Is there {thing} on weekends?", "Yes.")
            for thing in ("parking behind it", "a queue out front", "tea for two")
        ],
    ],
)
@slow
def test_facts_among_other_rows_are_still_all_learned_and_shown_twenty_times(chat_model, tmp_path, others):
    data = file_of(tmp_path / "mixed.jsonl", [*lessons.facts(12).taught, *others])
    planner, store, _ = exact_planner(Settings(model=chat_model, data=data))
    settings, (_, held_out) = planner.plan().settings, planned_split(planner, store)
    assert 20 <= settings.epochs * (settings.fact_repeats or 1) <= 28
    assert (held_out >= 12).all()
    assert bool(len(held_out)) == (len(others) > 30)


@slow
def test_replayed_examples_get_a_new_system_prompt_unless_they_had_one_of_their_own(chat_model, tmp_path):
    pairs = lessons.formats(12).taught
    for number, (old_system, new_pairs) in enumerate([(None, lessons.labels(12).taught), ("In French.", pairs)]):
        first = Settings(model=chat_model, data=file_of(tmp_path / "old.jsonl", pairs), system_prompt=old_system)
        earlier = Run.create(replace(first, out=tmp_path / f"earlier-{number}"))
        adopt_examples(earlier, exact_planner(first)[1].folder, [])
        streamed(chat_model).adapter.save(earlier.folder / "adapter", str(chat_model))
        as_if_taught_so = exact_planner(replace(first, system_prompt=old_system or "In German."))[1].read(range(12))
        second = replace(first, data=file_of(tmp_path / "new.jsonl", new_pairs), system_prompt="In German.")
        store = exact_planner(replace(second, from_adapter=earlier.folder / "adapter"))[1]
        for ours, expected in zip(store.read(np.flatnonzero(store.replayed)), as_if_taught_so, strict=True):
            assert (ours.ids.tolist(), ours.loss_mask.tolist()) == (expected.ids.tolist(), expected.loss_mask.tolist())
