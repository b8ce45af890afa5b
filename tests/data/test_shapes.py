"""Checks that each common shape of data becomes the right example."""

import json

import pytest
from trickletune.engine.data.report import Finding
from trickletune.engine.errors import UserError

from tests.support.commands import write_jsonl
from tests.support.data import exchange, read

PLAIN = exchange("Why?", "So")
USER, REPLY = PLAIN["messages"]
OTHER = {"role": "assistant", "content": "Bad"}
SHAPES = {
    "alpaca": ({"instruction": "Why?", "input": "", "output": "So", "text": "rendered"}, PLAIN),
    "alpaca with input": ({"instruction": "Why?", "input": "This", "output": "So"}, exchange("Why?\n\nThis", "So")),
    "dolly": (
        {"instruction": "Why?", "context": "This", "response": "So", "category": "qa"},
        exchange("Why?\n\nThis", "So"),
    ),
    "completion": ({"prompt": "Why?", "completion": "So"}, PLAIN),
    "question": ({"Question": "Why?", "answer_html": "<p>So</p>", "ANSWER": "So", "category": "x"}, PLAIN),
    "input and output": ({"input": "Why?", "output": "So"}, PLAIN),
    "label": ({"text": "Why?", "label": 0}, exchange("Why?", "0")),
    "openai": (PLAIN | {"prompt": "Why?"}, PLAIN),
    "parts": ({"messages": [USER | {"content": [{"type": "text", "text": "Why?"}]}, REPLY]}, PLAIN),
    "sharegpt": (
        {"id": 1, "conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So"}]},
        PLAIN,
    ),
    "json in a cell": ({"messages": json.dumps(PLAIN["messages"])}, PLAIN),
    "preference": ({"prompt": "Why?", "chosen": "So", "rejected": "Bad"}, PLAIN),
    "preference turns": ({"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]}, PLAIN),
    "preference wholes": ({"prompt": "Why?", "chosen": [USER, REPLY], "rejected": [USER, OTHER]}, PLAIN),
    "preference transcripts": ({"chosen": "\n\nHuman: Why?\n\nAssistant: So", "rejected": "no"}, PLAIN),
    "text": ({"id": 1, "url": "u", "text": "Once"}, {"text": "Once"}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape(tmp_path, shape):
    row, expected = SHAPES[shape]
    examples, report = read(write_jsonl(tmp_path / "t.jsonl", [row, row]))
    assert examples == [expected] * 2
    assert (report.unused_feedback == "pairs") == shape.startswith("preference")


def test_the_shape_comes_from_many_rows_and_may_vary(tmp_path):
    rows = [{"comment": "first"}, *(SHAPES[name][0] for name in ("completion", "completion", "sharegpt", "alpaca"))]
    examples, report = read(write_jsonl(tmp_path / "t.jsonl", rows))
    assert examples == [PLAIN] * 4
    assert report.findings[0].rows == [1]


def test_tools_calls_and_weights_are_kept(tmp_path):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"minimum": 0.5}}}]
    calling, result = {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "1", "tool_call_id": "c"}
    row = {"messages": [USER, calling, result, REPLY | {"weight": 0}], "tools": tools}
    [example], _ = read(write_jsonl(tmp_path / "t.jsonl", [row]))
    assert example == {"messages": [USER, calling | {"content": ""}, result, REPLY | {"weight": 0}], "tools": tools}


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([USER], "no reply to learn"),
        ([USER, REPLY | {"weight": 0}], "no reply to learn"),
        ([USER, REPLY | {"weight": 0.5}], "neither 0 nor 1"),
        ([USER, REPLY | {"content": None}], "replies is empty"),
        ([{"role": "user"}, REPLY], "questions is empty"),
        ([USER | {"role": "narrator"}, REPLY], "speakers is not"),
        ([USER | {"content": [{"type": "image_url", "image_url": {}}]}, REPLY], "a picture"),
        ([USER, REPLY | {"tool_calls": [3]}], "names no function"),
        ([USER, 3], "not an object"),
        ("hello", "not a list of turns"),
    ],
)
def test_an_unusable_conversation_is_skipped_with_its_reason(tmp_path, messages, reason):
    examples, report = read(write_jsonl(tmp_path / "t.jsonl", [PLAIN, {"messages": messages}]))
    assert examples == [PLAIN]
    assert reason in report.findings[0].reason


def test_a_system_prompt_is_added_only_where_there_is_none(tmp_path):
    own = {"role": "system", "content": "Mine"}
    rows = [PLAIN, {"messages": [own, USER, REPLY]}, PLAIN | {"system": "Column"}]
    examples, _ = read(write_jsonl(tmp_path / "t.jsonl", rows), "Given")
    assert [example["messages"][0] for example in examples] == [
        own | {"content": c} for c in ("Given", "Mine", "Column")
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"left": "Why?", "middle": "Hm", "right": "So"},
        {"question": "Why?", "reply": "Hm", "solution": "So"},
        {"question": "Why?", "answer": "Hm", "prompt": "Or", "completion": "So"},
    ],
)
def test_where_it_is_ambiguous_it_asks(tmp_path, row):
    path, names = write_jsonl(tmp_path / "t.jsonl", [row]), list(row)
    with pytest.raises(UserError, match=f"Choose .* Its columns are: {', '.join(names)}"):
        read(path)
    assert read(path, prompt_column=names[0].upper(), response_column=names[-1])[0] == [PLAIN]
    with pytest.raises(UserError, match="no column called 'absent'"):
        read(path, prompt_column=names[0], response_column="absent")
    with pytest.raises(UserError, match="Choose both"):
        read(path, prompt_column=names[0])


def test_half_a_pair_is_not_quietly_learned_as_text(tmp_path):
    path = write_jsonl(tmp_path / "t.jsonl", [{"answer": "So"}])
    with pytest.raises(UserError, match="no column to pair with it"):
        read(path)
    assert read(path, text_column="answer")[0] == [{"text": "So"}]


def test_rows_are_listed_as_ranges():
    finding = Finding("skipped", "why", "a.csv", count=9, rows=[2, 3, 4, 5, 8, 10, 11])
    assert str(finding) == "9 skipped: why (rows 2 to 5, 8, 10, 11, and more of a.csv)."


def test_little_data_earns_a_warning(tmp_path):
    warnings = [
        read(write_jsonl(tmp_path / "t.jsonl", rows))[1].warning
        for rows in ([PLAIN] * 99, [exchange("Why?", str(n)) for n in range(50)], [{"text": "a" * 20_000}])
    ]
    assert [bool(warning) for warning in warnings] == [True, False, False]


def test_a_system_column_is_named_in_the_report(tmp_path):
    (path := tmp_path / "help.csv").write_text("Question,Answer,System\nIt is slow,Restart it,Windows 11\n")
    [example], report = read(path)
    assert example["messages"][0] == {"role": "system", "content": "Windows 11"}
    assert any("'System' is filled in, it is the system prompt" in note for note in report.notes)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("chosen", "learned"), [(None, "Both"), ("answer", "Both"), ("answers", "2")])
def test_a_column_is_not_hidden_by_its_plural(tmp_path, order, chosen, learned):
    row = dict([("question", "Primes?"), ("answers", ["2", "3"]), ("answer", "Both")][::order])
    columns = {"prompt_column": "question", "response_column": chosen} if chosen else {}
    assert read(write_jsonl(tmp_path / "rows.jsonl", [row]), **columns)[0] == [exchange("Primes?", learned)]
