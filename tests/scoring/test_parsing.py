from decimal import Decimal

import pytest
from trickletune.engine.data.chat_format import choose_format
from trickletune.engine.data.encoder import Encoder
from trickletune.engine.data.reply_parsing import (
    ToolCall,
    ends_in_a_number,
    final_number,
    json_in,
    tool_calls,
    without_reasoning,
)

from tests.support.tokenizers import TEMPLATES, make_tokenizer

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TOOLS = [{"type": "function", "function": {"name": "tide_at", "description": "Tides.", "parameters": PARAMETERS}}]
QUESTION = {"role": "user", "content": "When?"}


def calling(port):
    call = {"type": "function", "function": {"name": "tide_at", "arguments": {"port": port}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("16 - 3 = 13, so #### 13", "13"),
        ("#### 5\nThat took 3 steps.", "5"),
        ("The answer is -4.", "-4"),
        ("10-4", "4"),
        ("It is -$1,234.50", "-1234.5"),
        ("Das macht 3,5 Liter", "3.5"),
        ("0,125", "0.125"),
        ("About .5", "0.5"),
        ("3/4 of it", "0.75"),
        ("1, 2, 3", "3"),
        ("Nothing.", None),
    ],
)
def test_the_final_number(reply, number):
    assert final_number(reply) == (number and Decimal(number))


def test_a_reply_ends_in_a_number_only_if_little_follows():
    assert all(map(ends_in_a_number, ["#### 72", "It is **18** apples.", "$\\boxed{4}$.", "12%"]))
    assert not any(map(ends_in_a_number, ["In 1912 the ship went down.", "Is it 4?", ""]))
    assert not any(
        map(ends_in_a_number, ["2024-05-03", "14:30", "3.5.2024", "May 3, 2024", "SELECT a FROM b WHERE id = 7"])
    )
    assert all(map(ends_in_a_number, ["3/4", "2 + 3 = 5", "-4.5"]))


def test_a_short_reply_with_several_numbers_ends_in_its_answer_only_if_it_states_a_result():
    assert all(map(ends_in_a_number, ["Twice 4 is 8", "15% of 80 is $12.", "3 and 4 makes **7**", "2 minus 5 is -3"]))
    assert not any(map(ends_in_a_number, ["It is 3 May 2024", "It is May 3, 2024", "1, 2, 3", "10 to 12"]))


def test_only_an_object_or_a_list_is_json():
    assert [json_in(text) for text in ("12", '"a"', "[" * 5000, "Here:\n```\n[1]\n```", "{}")] == [
        None,
        None,
        None,
        [1],
        {},
    ]


@pytest.mark.parametrize("template", ["smollm2", "qwen2_5", "qwen3", "llama3_1", "mistral_v3"])
def test_a_call_as_training_writes_it_is_read_back(template):
    chat_format = choose_format(Encoder(make_tokenizer(template)), "model", "template")
    chat = chat_format.adapt([QUESTION, calling("Hull")], TOOLS)
    _, ids = chat_format.exchange_ids(chat.messages[:-1], chat.messages[-1], chat.tools)
    reply = without_reasoning(chat_format.encoder.decode(ids[:-1]))
    assert tool_calls(reply) == [ToolCall("tide_at", '{"port": "Hull"}')]


@pytest.mark.parametrize("template", ["qwen3_5_nothink", "gemma4", "glm4moe", "gptoss"])
def test_a_call_that_is_not_written_as_json_is_told_from_another(template):
    tokenizer = make_tokenizer("smollm2")
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")

    def calls(port):
        text = tokenizer.apply_chat_template([QUESTION, calling(port)], tools=TOOLS, tokenize=False)
        return tool_calls(text.rpartition("When?")[2])

    assert [call.name for call in calls("Hull")] == ["tide_at"]
    assert "Hull" in calls("Hull")[0].arguments
    assert calls("Hull") != calls("Leith")
