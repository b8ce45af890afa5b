"""Documents become passages and sentences."""

import random

import docx
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from trickletune.engine.data.library import Library
from trickletune.engine.data.passages import LONGEST_PASSAGE, Passage, split_document
from trickletune.engine.settings import Source

from tests.support.data import make_pdf, write_epub, write_opendocument

FIRST, SECOND = "The hens lay at dawn.", "The goat sleeps in the barn."


def write_word(path):
    document = docx.Document()
    for level, (heading, text) in enumerate([("The farm", ""), ("hens.", FIRST), ("goats.", SECOND)]):
        document.add_heading(heading, min(level, 1))
        document.add_paragraph(text)
    document.save(path)


HTML = f"<h1>The farm</h1><h2><i>hens.</i></h2><p>{FIRST}</p><h2>goats.</h2><p>{SECOND}</p>"
ODT = HTML.replace("<i>", "").replace("</i>", "").replace("p>", "text:p>")
for level in "12":
    ODT = ODT.replace(f"<h{level}>", f'<text:h text:outline-level="{level}">').replace(f"</h{level}>", "</text:h>")
MARKED = {
    "a.md": lambda path: path.write_text(f"The farm\n===\n## hens.\n{FIRST}\n\n## goats. ##\n\n{SECOND}\n"),
    "a.html": lambda path: path.write_text(HTML),
    "a.epub": lambda path: write_epub(path, {"one": HTML}),
    "a.odt": lambda path: write_opendocument(path, ODT),
    "a.docx": write_word,
}
PLAIN = f"The farm\nHens\n{FIRST}\nGoats\n{SECOND}"
UNMARKED = {
    "a.txt": lambda path: path.write_bytes(PLAIN.replace("\n", "\r\n\r\n").encode("utf-16")),
    "a.pdf": lambda path: path.write_bytes(make_pdf([PLAIN])),
}


@pytest.mark.parametrize("name", MARKED | UNMARKED)
def test_each_format_is_split_at_its_headings_and_keeps_the_title(tmp_path, name):
    (MARKED | UNMARKED)[name](tmp_path / name)
    titles = ("hens.", "goats.") if name in MARKED else ("Hens", "Goats")  # no guess would take the former for headings
    expected = [Passage(name, f"The farm > {title}", text) for title, text in zip(titles, (FIRST, SECOND), strict=True)]
    assert Library.of([Source(path=tmp_path / name)]).passages == expected


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("My_hens.txt", FIRST, [("My hens", FIRST)]),
        ("scan0001.txt", FIRST, [("", FIRST)]),
        ("a1.md", "# Run\n```\n# a comment\n```", [("Run", "```\n# a comment\n```")]),
        ("a1.md", f"# Ask Bo first\n# Hens\n{FIRST}", [("", "Ask Bo first"), ("Hens", FIRST)]),
        ("a1.md", f"{FIRST}\n---\n{SECOND}", [("", f"{FIRST}\n---\n{SECOND}")]),
        ("a1.txt", f"Bins: Tuesday\n{FIRST}", [("", f"Bins: Tuesday\n{FIRST}")]),
    ],
)
def test_what_is_a_title_and_what_is_text(name, text, expected):
    assert [(each.title, each.text) for each in split_document(name, text, {})] == expected


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Pike paid 3.50 to J. R. Hall, e.g. in May.", " ", '"Was it so?"', " ", "It was."],
        ["Bins: Tuesday", "\n", "Key: under the pot", "\n", "- eggs", "\n", "2. Boil them.", "\n", "a\tb"],
        ["\u732b\u304c\u3044\u308b\u3002", "", "\u72ac\u3082\u3044\u308b\u3002"],
        ["This line was wrapped by the margin of the page, just before\nOslo was named.", "\n", "It snows."],
    ],
)
def test_sentences(sentences):
    assert Passage("", "", "".join(sentences)).sentences == [each.replace("\n", " ") for each in sentences[::2]]


@seed(0)
@settings(max_examples=60, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(
            ["word ", "Name", ". ", "\n", "\n\n", "\n# Top\n", "\n## Sub\n", "x" * 700, "so " * 150, " " * 900]
        )
    )
)
def test_no_word_is_lost_and_no_passage_is_too_long(pieces):
    text = "".join(pieces)
    passages = list(split_document("a1.md", text, {}))
    kept = "".join(each.with_title for each in passages)
    assert all(0 < len(each.text) <= LONGEST_PASSAGE for each in passages)
    assert all(kept.count(word) >= text.count(word) for word in ("x", "so", "word", "Top", "Sub"))


def test_an_edit_in_a_long_text_without_headings_changes_only_the_passages_beside_it():
    draw = random.Random(0)
    sentences = [f"Item {number} is {'very ' * draw.randrange(20)}old." for number in range(2000)]
    before = set(split_document("a", " ".join(sentences), {}))
    for place in range(0, 2000, 199):
        edited = [*sentences[:place], "A new sentence of some length has come in here.", *sentences[place:]]
        assert 1 <= len(set(split_document("a", " ".join(edited), {})) - before) <= 4 < len(before) / 20
