"""A table as people really save it gives the same examples as a clean one."""

import csv
import datetime
import io

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trickletune.engine.data.cells import parsed
from trickletune.engine.data.formats import tables
from trickletune.engine.errors import UserError

from tests.support.data import exchange, read, records_of

PAIRS = [("What is a café?", "A place, for “coffee”; naïve.\nTwo lines."), ("Agent's number?", "007"), ("Why?", "NA")]
EXPECTED = [exchange(*pair) for pair in PAIRS]

awkward = st.sampled_from(
    ["007", "null", "None", "NA", "1.50", "TRUE", "=1+1", '"quoted" start', " padded ", "a,b;c\td|e"]
)
western = st.text("abc XYZ 019,;|\t\"'\n?.", min_size=1, max_size=30).map("Café {}".format)
anything = st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1, max_size=30).filter(str.strip)
# Without a byte order mark, only what the bytes would spell can tell the two orders of UTF-16 apart.
assigned = st.text(st.characters(exclude_categories=["Cs", "Cc", "Cn", "Co"]), min_size=1, max_size=30)
UNUSUAL_CELLS = {"cp1252": st.nothing(), **dict.fromkeys(("utf-16-le", "utf-16-be"), assigned.filter(str.strip))}


def written(rows, separator=",", line_end="\n", quoting=csv.QUOTE_MINIMAL):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", quoting=quoting).writerows(rows)
    return text.getvalue().replace("\n", line_end)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(
    data=st.data(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]),
    separator=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    header=st.sampled_from([("question", "answer"), ("QUESTION", "Answer "), ("Questions:", "answers")]),
    above=st.sampled_from([[], [["My FAQ"]], [["My FAQ", ""], ["Saved", "3 May"], []]]),
    hint=st.booleans(),
)
def test_tables_round_trip(tmp_path_factory, data, encoding, separator, line_end, quoting, header, above, hint):
    cell = awkward | western | UNUSUAL_CELLS.get(encoding, anything)
    # Under `answers`, a list or an object with something in it holds the answers. test_meaning.py covers those.
    answer = cell.filter(lambda text: parsed(text) in (text, {})) if header[1] == "answers" else cell
    pairs = data.draw(st.lists(st.tuples(cell, answer), min_size=1, max_size=6))
    rows = [*above, header, *(row for pair in pairs for row in (pair, ["", ""]))]
    path = tmp_path_factory.getbasetemp() / "table.csv"
    path.write_bytes(
        (f"sep={separator}{line_end}" * hint + written(rows, separator, line_end, quoting)).encode(encoding)
    )
    # No code page can be told from random letters. Finding one from real words is tested below.
    examples, report = read(path, encoding=encoding if encoding == "cp1252" else None)
    assert examples == [exchange(*pair) for pair in pairs]
    assert report.rows == len(pairs)


@pytest.mark.parametrize("answers", [["{}"], ["Yes.", "{}"], ["Yes.", "No.", '{"name": "Ada"}']], ids=str)
def test_an_object_among_answers_that_are_text_stays_text(tmp_path, answers):
    pairs = [(f"Question {number}?", answer) for number, answer in enumerate(answers)]
    (tmp_path / "table.csv").write_text(written([("questions", "answers"), *pairs]))
    assert read(tmp_path / "table.csv")[0] == [exchange(*pair) for pair in pairs]


@pytest.mark.parametrize(
    ("encoding", "pair"),
    [
        ("cp1251", ("Где находится ближайшая библиотека?", "Она находится напротив вокзала, на главной улице.")),
        ("cp932", ("一番近い図書館はどこですか", "駅のとなりにあります。歩いて五分です。")),
        ("gbk", ("最近的图书馆在哪里", "就在火车站旁边。我们可以一起走过去。")),
        ("cp949", ("가장 가까운 도서관은 어디에 있습니까", "기차역 바로 옆에 있습니다.")),
        ("cp1252", PAIRS[0]),
        ("cp1252", ("What does it cost?", "5 €")),
        ("cp1252", ("Où est la bibliothèque?", "Près de la forêt.")),
        ("cp1252", ("Wie groß ist die Tür?", "Über zwei Meter.")),
        ("cp1250", ("Gdzie jest najbliższa biblioteka?", "W Łodzi, obok dworca głównego.")),
        ("cp1254", ("En yak\u0131n kütüphane nerede?", "İstasyonun kar\u015f\u0131s\u0131nda.")),
        ("mac-roman", ("Où est la bibliothèque?", "Près de la gare, en face du théâtre.")),
    ],
)
def test_national_encodings_are_recognised_and_named(tmp_path, encoding, pair):
    (tmp_path / "t.csv").write_bytes(written([("question", "answer"), pair]).encode(encoding))
    examples, report = read(tmp_path / "t.csv")
    assert examples == [exchange(*pair)]
    assert "It is not UTF-8" in report.notes[0]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("plain_rows", [0, 20_000])
def test_one_accent_is_read_rightly_however_late_it_comes(tmp_path, encoding, plain_rows):
    text = "question,answer\n" + "Where is the station?,It is over there.\n" * plain_rows + "Where now?,To the café.\n"
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    rows, ledger = records_of(tmp_path / "t.csv")
    assert rows[-1] == {"question": "Where now?", "answer": "To the café."}
    assert any("It is not UTF-8" in note for note in ledger.notes) == (encoding == "cp1252")


def test_a_foreign_byte_in_utf8_is_never_passed_over(tmp_path):
    (tmp_path / "t.csv").write_bytes(("q,a\n" + "Où?,Là\n" * 50).encode() + b"Caf\xe9?,Oui\n")
    assert "It is not UTF-8" in read(tmp_path / "t.csv")[1].notes[0]
    with pytest.raises(UserError, match="is not utf-8 text throughout"):
        read(tmp_path / "t.csv", encoding="utf-8")


@pytest.mark.parametrize("separator", ";\t|")
def test_commas_in_sentences_are_not_the_separator(tmp_path, separator):
    pairs = [
        ("All well.", "The rock is covered in weed, foam and one boot."),
        ("Wind north, with snow.", "Yes, it is."),
    ]
    (tmp_path / "t.csv").write_text(written(pairs, separator))
    assert read(tmp_path / "t.csv")[0] == [exchange(*pair) for pair in pairs]


def test_naming_columns_takes_work_in_proportion_to_their_number(monkeypatch):
    calls = []
    monkeypatch.setattr(tables, "normalised_name", lambda name: calls.append(name) or name.lower())
    names = tables.column_names(["a", "A", "", "a (2)", *map(str, range(2000))], range(1, 2005))
    assert names[:4] == ["a", "A (2)", "column 3", "a (2) (4)"]
    assert len(calls) < 3 * len(names)


def test_a_record_has_no_empty_cells_of_nameless_columns(tmp_path):
    gap = "," * 1000
    (tmp_path / "t.csv").write_text(f"question,answer{gap}note\nWhy?,{gap}\n")
    assert records_of(tmp_path / "t.csv")[0] == [{"question": "Why?", "answer": "", "note": ""}]


def test_a_title_is_named_as_not_used(tmp_path):
    (tmp_path / "t.csv").write_text("My FAQ\nquestion,answer\nWhy?,So\n")
    assert list(records_of(tmp_path / "t.csv")[1].unused) == [("part", "My FAQ")]


@pytest.mark.parametrize("title", ["", "My list\n\n", "# Exported: today\n# By me\n"])
def test_one_column_may_have_a_title_and_a_null_character(tmp_path, title):
    (tmp_path / "t.csv").write_text(f"{title}Question\nWhy is it so?\nHow\0 far is it?\n")
    records, _ = records_of(tmp_path / "t.csv")
    assert [list(record) for record in records] == [["Question"]] * 2


def test_a_known_name_in_a_list_of_words_is_no_header(tmp_path):
    (tmp_path / "t.csv").write_text("apple\nquestion\npear\nplum\n")
    assert len(records_of(tmp_path / "t.csv")[0]) == 4


def test_an_encoding_can_be_named(tmp_path):
    (tmp_path / "t.csv").write_bytes("q,a\nGdzie?,Łódź\n".encode("cp1250"))
    assert read(tmp_path / "t.csv", encoding="cp1250")[0] == [exchange("Gdzie?", "Łódź")]
    with pytest.raises(UserError, match="no encoding called"):
        read(tmp_path / "t.csv", encoding="hex")


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    "above", [[], [["English", "French"]], [["My list"], []], [["Customer question", "Our answer"]]]
)
def test_without_a_known_header_two_columns_are_read_in_order(tmp_path, separator, above):
    (tmp_path / "t.csv").write_text(written([*above, *PAIRS], separator), encoding="utf-8")
    assert read(tmp_path / "t.csv")[0] == EXPECTED


def test_a_word_list_keeps_its_first_row_unless_told(tmp_path):
    (tmp_path / "t.csv").write_text("cat,chat noir\ndog,chien\nbird,oiseau\n")
    examples, report = read(tmp_path / "t.csv")
    assert len(examples) == 3
    assert "Row 1 is taken as data" in report.notes[0]
    assert len(read(tmp_path / "t.csv", header=True)[0]) == 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('q\ta\n"Hi" she said\tYes\nNext\t"No"\n', [exchange('"Hi" she said', "Yes"), exchange("Next", "No")]),
        ('question, answer\nWhy?, "So, there"\n', [exchange("Why?", "So, there")]),
        ("text\nOne, two, three\nFour; five\n", [{"text": "One, two, three"}, {"text": "Four; five"}]),
        (",Answer,Question\n0,No,Why?\n", [exchange("Why?", "No")]),
    ],
)
def test_hand_typed_tables(tmp_path, text, expected):
    (tmp_path / "t.csv").write_text(text)
    assert read(tmp_path / "t.csv")[0] == expected


def test_every_unusable_row_is_reported_with_its_spreadsheet_row(tmp_path):
    (tmp_path / "t.csv").write_text('q,a\n"two\nlines",fine\n\nno answer,\nextra,one, two\nq,a\n"two\nlines",fine\n')
    examples, report = read(tmp_path / "t.csv")
    assert len(examples) == 2
    assert [(finding.outcome, finding.reason[:16], finding.rows) for finding in report.findings] == [
        ("skipped", "its answer is em", [4]),
        ("skipped", "it has more cell", [5]),
        ("skipped", "it repeats the h", [6]),
        ("duplicate", "the same as an e", [7]),
    ]


def test_a_workbook_with_a_cover_sheet_a_title_and_typed_cells(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("FAQ")
    typed = [(12, "12"), (0.1 + 0.2, "0.3"), (True, "TRUE"), (datetime.date(2024, 2, 1), "2024-02-01")]
    for row in [[], ["Title"], ["Question", "Answer"], *PAIRS, *(("Value?", value) for value, _ in typed), ["Empty"]]:
        sheet.append([None, *row])
    book.save(tmp_path / "t.xlsx")
    examples, report = read(tmp_path / "t.xlsx")
    assert examples == EXPECTED + [exchange("Value?", text) for _, text in typed]
    assert report.findings[0].rows == [11]
    assert ("sheet", "Sheet") in {(unused.kind, unused.name) for unused in report.unused}
    assert read(tmp_path / "t.xlsx", sheet="Sheet")[0] == [{"text": "Read me first"}]


def test_parquet_with_nested_conversations(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(EXPECTED), tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet")[0] == EXPECTED
