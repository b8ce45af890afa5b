"""Reading and tokenising pairs, verdicts and prompts."""

import json

import numpy as np
import pytest
from trickletune.engine.data.corrections import Corrections
from trickletune.engine.data.feedback import in_trl_shape
from trickletune.engine.data.report import Report
from trickletune.engine.data.store import DamagedStore, verify_store
from trickletune.engine.planning.estimate import exact_planner, planned_split
from trickletune.engine.projects.corrections import Correction
from trickletune.engine.settings import Source

from tests.support.commands import trickletune, write_jsonl
from tests.support.data import read
from trickletune import Settings, UserError


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


def lines(path, reads, **how):
    report = Report(reads=reads)
    rows = [row for _, row in report.read([Source(path=path, **how)], None)]
    return [line for row in rows for line in in_trl_shape(row.example, reads)], report


ASKED, GOOD, BAD = user("The sky is"), reply("blue."), reply("green.")
PAIR = {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]}
SHAPES = {
    "explicit text": {"prompt": "The sky is", "chosen": "blue.", "rejected": "green."},
    "implicit text": {"chosen": "The sky is blue.", "rejected": "The sky is green."},
    "explicit messages": PAIR,
    "implicit messages": {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    "a prompt that the messages repeat": {"prompt": "The sky is", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    "with the chosen messages again": {
        "messages": [ASKED, GOOD],
        "chosen": [ASKED, GOOD],
        "rejected": [ASKED, BAD],
        "prompt": "The sky is",
    },
    "a transcript": {
        side: f"\n\nHuman: The sky is\n\nAssistant: {text}"
        for side, text in (("chosen", "blue."), ("rejected", "green."))
    },
    "Alpaca": {"instruction": "The sky is", "input": "", "chosen": "blue.", "rejected": "green."},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "The sky is"}],
        "chosen": {"from": "gpt", "value": "blue."},
        "rejected": {"from": "gpt", "value": "green."},
    },
    "OpenAI": {
        "input": {"messages": [ASKED], "tools": [], "parallel_tool_calls": True},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "better and worse": {"Question": "The sky is", "Better answer": "blue.", "Worse answer": "green."},
    "an answer and a bad one": {"question": "The sky is", "answer": "blue.", "bad_answer": "green."},
    "marked in the chat": Correction([ASKED], GOOD, BAD).to_json(),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_pair_reads_alike(tmp_path, shape):
    path = write_jsonl(tmp_path / "pairs.jsonl", [SHAPES[shape]])
    assert lines(path, "pairs")[0] == [PAIR]
    verdicts = [{"prompt": [ASKED], "completion": [turn], "label": turn is GOOD} for turn in (GOOD, BAD)]
    assert lines(path, "verdicts")[0] == verdicts


def test_only_the_last_reply_of_a_conversation_is_compared(tmp_path):
    history = [{"role": "system", "content": "Be brief."}, user("Hi"), reply("Hello"), ASKED]
    path = write_jsonl(tmp_path / "pairs.jsonl", [{"chosen": [*history, GOOD], "rejected": [*history, BAD]}])
    assert lines(path, "pairs")[0] == [PAIR | {"prompt": history}]


def test_columns_with_other_names_can_be_chosen(tmp_path):
    (path := tmp_path / "pairs.csv").write_text("Ask,Mine,Theirs\nThe sky is,blue.,green.\n")
    assert lines(path, "pairs", prompt_column="Ask", response_column="Mine", rejected_column="Theirs")[0] == [PAIR]
    with pytest.raises(UserError, match="no column called 'Other'"):
        lines(path, "pairs", prompt_column="Ask", response_column="Mine", rejected_column="Other")


def test_rows_that_are_no_pairs_are_counted_and_left_out(tmp_path):
    rows = [
        SHAPES["explicit text"],
        {"prompt": "Same?", "chosen": "Yes.", "rejected": "Yes."},
        {"prompt": "Alone?", "chosen": "Yes.", "rejected": ""},
        {"chosen": [ASKED, GOOD], "rejected": [user("Another question"), BAD]},
    ]
    found, report = lines(write_jsonl(tmp_path / "pairs.jsonl", rows), "pairs")
    assert found == [PAIR]
    assert list(map(str, report.findings)) == [
        "1 skipped: its two replies are the same (row 2).",
        "1 left out: it has no worse reply to compare with (row 3).",
        "1 skipped: its two sides are not replies to the same question (row 4).",
    ]


def test_thumbs_are_verdicts_and_one_that_is_neither_is_left_out(tmp_path):
    table = "question,answer,thumbs\nSky?,blue.,up\nSky?,green.,down\nSky?,red.,unsure\nSky?,grey.,\n"
    (path := tmp_path / "thumbs.csv").write_text(table)
    found, report = lines(path, "verdicts")
    assert [(line["completion"], line["label"]) for line in found] == [([GOOD], True), ([BAD], False)]
    assert report.count("left out") == 2
    assert read(path)[1].unused_feedback == "verdicts"


@pytest.mark.parametrize(("reads", "remedy"), [("pairs", "rejected-column"), ("verdicts", "column called label")])
def test_data_without_feedback_is_refused_with_a_remedy(questions, reads, remedy):
    with pytest.raises(UserError, match=remedy):
        lines(questions, reads)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"prompt": "The sky is", "topic": "weather", "level": "easy"})),
        ("b.jsonl", json.dumps({"prompt": [ASKED]})),
        ("c.jsonl", json.dumps({"messages": [ASKED]})),
        ("d.csv", "question\nThe sky is\n"),
        ("e.csv", "question,answer\nThe sky is,\n"),
        ("f.txt", "\nThe sky is\n\n"),
    ],
)
def test_a_prompt_needs_no_answer_for_rewards(tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    assert lines(path, "prompts")[0] == [{"prompt": [ASKED]}]


def test_private_text_is_masked_in_the_rejected_reply_and_for_reward_functions(tmp_path):
    row = {"prompt": "Mail me at jo@example.com", "chosen": "To bo@example.com", "rejected": "To mo@example.com"}
    path = write_jsonl(tmp_path / "pairs.jsonl", [row])
    for reads in ("pairs", "prompts"):
        [(_, found)] = Report(reads=reads).read([Source(path=path, mask_private=True)], None)
        assert not any(name in json.dumps([found.example, found.other_columns]) for name in ("jo@", "bo@", "mo@"))


def test_the_command_prints_trls_shapes_and_without_an_objective_the_chosen_reply(tmp_path):
    path = write_jsonl(tmp_path / "pairs.jsonl", [SHAPES["explicit text"]])
    assert json.loads(trickletune("data", path, "--objective", "dpo").stdout) == PAIR
    plain = trickletune("data", path)
    assert json.loads(plain.stdout) == {"messages": [ASKED, GOOD]}
    assert "--objective dpo" in plain.stderr
    assert "must be one of sft, dpo" in trickletune("data", path, "--objective", "ppo", status=2).stderr


def tokenised(model, rows, objective, **settings):
    return exact_planner(Settings(model=str(model), data=rows, objective=objective, device="cpu", **settings))


def test_pairs_that_the_length_limit_makes_alike_or_empty_are_counted(chat_model, no_bf16_probe):
    rows = [
        {"prompt": "A", "chosen": "x" * 300 + "1", "rejected": "x" * 300 + "2"},
        {"prompt": "q" * 300, "chosen": "x", "rejected": "y"},
        {"prompt": "B", "chosen": "x" * 300, "rejected": "y"},
        {"prompt": [user("q" * 300), reply("No"), user("C")], "chosen": "x", "rejected": "yy"},
    ]
    _, store, summary = tokenised(chat_model, rows, "dpo", seq_len=150)
    assert list(map(str, summary.report.findings)) == [
        "1 skipped: its two replies are the same up to the length limit (row 1).",
        "1 skipped: its prompt alone is longer than the length limit (row 2).",
        "1 shortened: its reply is cut off at the length limit (row 3).",
        "1 shortened: its earliest exchanges are left out, to fit the length limit (row 4).",
    ]
    cut, recent = store.read(range(len(store)))
    assert (len(cut), cut.partner.supervised, recent.supervised, recent.partner.supervised) == (150, 2, 2, 3)
    for pair in (cut, recent):
        assert np.array_equal(pair.ids[: pair.prompt_length], pair.partner.ids[: pair.partner.prompt_length])


@pytest.mark.parametrize("objective", ["dpo", "kto", "grpo"])
def test_no_prompt_is_both_learned_and_held_out(chat_model, no_bf16_probe, objective):
    rows = [{"prompt": f"Why {n % 20}?", "chosen": f"As {n}", "rejected": f"Not {n}"} for n in range(60)]
    planner, store, _ = tokenised(chat_model, rows, objective, holdout=0.3)
    prompts = [details.prompt for details in store.details()]
    learned, held_out = ({prompts[index] for index in side} for side in planned_split(planner, store))
    assert learned and held_out and not learned & held_out


def test_ktos_partner_is_its_own_prompt_with_another_reply_and_is_under_the_checksum(chat_model, no_bf16_probe):
    rows = [{"prompt": f"Why {n}?", "completion": "x" * (n + 1), "label": n % 2 == 0} for n in range(8)]
    _, store, _ = tokenised(chat_model, rows, "kto")
    samples = store.read(range(8))
    assert [sample.is_good for sample in samples] == [row["label"] for row in rows]
    assert sorted(each.partner.supervised for each in samples) == [each.supervised for each in samples]
    for sample in samples:
        assert sample.partner.supervised != sample.supervised
        assert np.array_equal(sample.ids[: sample.prompt_length], sample.partner.ids[: sample.partner.prompt_length])
    (store.folder / "partners" / "index.bin").write_bytes(b"")
    with pytest.raises(DamagedStore):
        verify_store(store.folder)


@pytest.mark.parametrize(
    ("correction", "chosen", "rejected"),
    [
        ({"messages": [ASKED, reply("grey.")]}, "grey.", "green."),
        ({"messages": [ASKED, BAD]}, "green.", "blue."),
        (Correction([ASKED], reply("grey."), reply("red.")).to_json(), "grey.", "red."),
    ],
)
def test_a_corrected_question_keeps_one_pair_that_prefers_the_correction(tmp_path, correction, chosen, rejected):
    other = {"prompt": "Grass is", "chosen": "green.", "rejected": "red."}
    sources = [
        Source(path=write_jsonl(tmp_path / "pairs.jsonl", [other, PAIR])),
        Source(path=write_jsonl(tmp_path / "corrections.jsonl", [correction]), corrections=True),
    ]
    rows = Report(reads="pairs").read_all(sources, None, Corrections(sources, None, "pairs").amend)
    learned = [line for _, row in rows if row.outcome == "learned" for line in in_trl_shape(row.example, "pairs")]
    assert learned[1:] == [PAIR | {"chosen": [reply(chosen)], "rejected": [reply(rejected)]}]


@pytest.mark.parametrize("opening", ["```csv", "```"])
def test_the_fence_around_a_pasted_column_is_no_prompt(tmp_path, opening):
    (path := tmp_path / "prompts.csv").write_text(f"{opening}\nprompt\nWhat is a cat?\nWhat is a dog?\n```\n")
    assert lines(path, "prompts")[0] == [{"prompt": [user(f"What is a {name}?")]} for name in ("cat", "dog")]


def test_a_prompt_that_begins_its_reply_is_skipped_for_that_reason(tmp_path):
    rows = [
        {"prompt": [ASKED], "answer": "blue."},
        {"prompt": [user("And grass?"), reply("It is")], "answer": "green."},
    ]
    found, report = lines(write_jsonl(tmp_path / "prompts.jsonl", rows), "prompts")
    assert len(found) == 1
    assert "ends with the start of a reply" in " ".join(report.lines())
