"""Reading the table that is to be answered, and writing it again with its answers."""

import datetime
import json
import zipfile

import openpyxl
import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.inference.applying import table as tables
from trickletune.engine.inference.applying.table import ChooseColumn, Table
from trickletune.engine.inference.applying.writing import require_writable, write_table
from trickletune.engine.settings import Source

from tests.support.commands import write_jsonl
from tests.support.sorting import read_csv, write_csv

FORMULAS = ["=1+1", "+SUM(A1)", "-2+3|cmd", "@here", " =A1"]


def asked(path, prompt_column=None, **layout):
    table = Table(Source(path=str(path), **layout), prompt_column)
    return [example and example["messages"][-1]["content"] for _, example in table.questions()]


def answered(path, out, answer="yes"):
    table = Table(Source(path=str(path)), None)
    return write_table(table, [{table.free_name("answer"): answer}] * table.rows, out)


@pytest.mark.parametrize(
    ("rows", "questions"),
    [
        ([("text",), ("One, two.",), ("Three.",)], ["One, two.", "Three."]),
        ([("id", "text", "label"), ("1", "One.", "a"), ("2", "", "b")], ["One.", None]),
        ([("id", "question", "when"), ("1", "Why?", "noon")], ["Why?"]),
        ([("instruction", "input"), ("Add.", "1 2"), ("Sing.", "")], ["Add.\n\n1 2", "Sing."]),
        ([("instruction", "input", "output"), ("Add.", "1 2", "3")], ["Add.\n\n1 2"]),
        (
            [("Beschwerde",), ("Es ist kaputt gegangen, leider.",), ("Wo bleibt denn mein Paket?",)],
            ["Es ist kaputt gegangen, leider.", "Wo bleibt denn mein Paket?"],
        ),
    ],
)
def test_the_question_is_found_with_or_without_an_answer(tmp_path, rows, questions):
    assert asked(write_csv(tmp_path / "rows.csv", rows)) == questions


def test_the_template_of_training_makes_the_question(tmp_path):
    path = write_csv(tmp_path / "rows.csv", [("Subject", "Body"), ("Help me now", "It broke in two.")])
    layout = {"prompt_template": "{Subject}: {Body}", "response_column": "Team", "header": True}
    assert asked(path, **layout) == ["Help me now: It broke in two."]
    assert asked(path, "body", **layout) == ["It broke in two."]


def test_a_conversation_is_asked_its_last_question(tmp_path):
    turns = [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate("abcd")]
    assert asked(write_jsonl(tmp_path / "chats.jsonl", [{"messages": turns}, {"messages": turns[:1]}])) == ["c", "a"]


def test_a_column_in_doubt_is_asked_about(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"north": "a b", "south": "c d", "west": "e f"}])
    for column, message in ((None, "not clear which column"), ("east", "no column called 'east'")):
        with pytest.raises(ChooseColumn, match=f"{message}.* north, south, west"):
            asked(path, column)
    assert asked(path, "south") == ["c d"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.csv", "id,text\n1,One\n2,Two,and a stray\n3,Three\n", "Row 3 of rows.csv cannot be read"),
        ("rows.csv", "id,text\n1,a\n2,b\n3,c\n4,d\n", "more than the limit of 3 rows"),
        ("rows.csv", "id,text\n", "has no rows"),
        ("rows.md", "Words.", "a document, not a table"),
    ],
)
def test_a_file_that_cannot_be_copied_whole_is_refused_at_once(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(tables, "MOST_ROWS", 3)
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        asked(tmp_path / name)


def test_an_output_is_never_overwritten(tmp_path):
    (tmp_path / "old.csv").write_text("mine")
    for name, message in (("old.csv", "already exists"), ("new.pdf", ".csv, .tsv"), ("no/new.csv", "no folder")):
        with pytest.raises(UserError, match=message):
            require_writable(tmp_path / name)


def test_a_csv_keeps_its_cells_its_separator_and_its_own_answer_column(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_bytes(
        'id;question;Answer\r\n007;"Caf\u00e9 au lait,\nou th\u00e9?";NA\r\n-1,5;Why?;\r\n'.encode("cp1252")
    )
    assert answered(path, tmp_path / "out.csv") == []
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbfid;question;Answer;answer_2\r\n")
    rows = [list(row.values()) for row in read_csv(tmp_path / "out.csv", delimiter=";")]
    assert rows == [["007", "Caf\u00e9 au lait,\nou th\u00e9?", "NA", "yes"], ["-1,5", "Why?", "", "yes"]]


def test_columns_keep_their_order_and_their_titles(tmp_path):
    lines = [",,text,Note,note", "0,,One.,a,b", "1,,Two.,c,d", "2,rare,Three.,e,f"]
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    table = Table(Source(path=str(tmp_path / "rows.csv")), "text")
    write_table(table, [{"answer": "yes"}] * 3, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        f"{lines[0]},answer",
        *(f"{each},yes" for each in lines[1:]),
    ]


def test_two_columns_of_text_are_not_guessed_between(tmp_path):
    with pytest.raises(ChooseColumn):
        asked(write_jsonl(tmp_path / "rows.jsonl", [{"customer": "Ann Lee", "complaint": "It broke in two."}]))


def test_a_workbook_whose_styles_are_refused_is_still_answered(tmp_path):
    book = openpyxl.Workbook()
    for row in (["question", "id"], ["Why?", 7]):
        book.active.append(row)
    book.save(tmp_path / "sound.xlsx")
    with zipfile.ZipFile(tmp_path / "sound.xlsx") as sound, zipfile.ZipFile(tmp_path / "odd.xlsx", "w") as odd:
        for name in sound.namelist():
            odd.writestr(name, sound.read(name).replace(b'<family val="2"', b'<family val="34"'))
    assert "as the text that it shows" in answered(tmp_path / "odd.xlsx", tmp_path / "out.xlsx")[0]
    assert list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.values)[1] == ("Why?", "7", "yes")


def test_a_long_id_is_not_rounded(tmp_path):
    answered(write_jsonl(tmp_path / "rows.jsonl", [{"text": "Why?", "id": 1234567890123456789}]), tmp_path / "out.xlsx")
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["B2"].value == "1234567890123456789"


def test_no_cell_becomes_a_formula(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": text, "=id": 1} for text in FORMULAS])
    for suffix in ("csv", "xlsx", "jsonl"):
        answered(path, tmp_path / f"out.{suffix}", answer="=2+2")
    assert read_csv(tmp_path / "out.csv") == [{"text": f"'{text}", "'=id": "1", "answer": "'=2+2"} for text in FORMULAS]
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert list(sheet.values) == [("text", "=id", "answer"), *((text, 1, "=2+2") for text in FORMULAS)]
    assert {cell.data_type for row in sheet for cell in row} == {"s", "n"}
    assert json.loads((tmp_path / "out.jsonl").read_text().split("\n")[0]) == {
        "text": "=1+1",
        "=id": 1,
        "answer": "=2+2",
    }


def test_a_workbook_keeps_its_title_its_types_and_its_other_sheets(tmp_path):
    book, day = openpyxl.Workbook(), datetime.datetime(2024, 5, 1)
    book.active.title = "Cover"
    book.active["A1"] = "Our tickets"
    sheet = book.create_sheet("Inbox")
    for row in (["May"], [], ["question", "answer", "day"], ["=Why?", 1.5, day], [], ["How?", 2, day]):
        sheet.append(row)
    sheet["A4"].data_type = "s"
    book.save(tmp_path / "rows.xlsx")
    answered(tmp_path / "rows.xlsx", tmp_path / "out.xlsx", answer="=a\x00b")
    written = openpyxl.load_workbook(tmp_path / "out.xlsx")
    assert written["Cover"]["A1"].value == "Our tickets"
    assert [row for row in written["Inbox"].values if any(row)] == [
        ("May", None, None, None),
        ("question", "answer", "day", "answer_2"),
        ("=Why?", 1.5, day, "=a\ufffdb"),
        ("How?", 2, day, "=a\ufffdb"),
    ]
    assert written["Inbox"]["A4"].data_type == written["Inbox"]["D4"].data_type == "s"
