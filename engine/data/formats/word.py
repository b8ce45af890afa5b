"""Reads Word documents. It walks their XML, since python-docx's own view omits insertions, equations and text boxes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trickletune.engine.data.formats.documents import admitted, document_records, drops_hidden, name_pictures, raised
from trickletune.engine.data.formats.equations import linear
from trickletune.engine.data.formats.packages import as_transitional, local_name
from trickletune.engine.data.formats.records import Record, reading_as
from trickletune.engine.data.ledger import Ledger
from trickletune.engine.settings import Source

# Text that was deleted or moved away, and the second copy that Word keeps of a text box.
_NOT_SHOWN = ("del", "moveFrom", "Fallback")
_HEADING_LEVELS = {"title": 0} | {f"heading {level}": level for level in range(1, 10)}
# These two are by the last word of a relationship's type.
_ASIDES = {
    "footnotes": "footnotes",
    "endnotes": "endnotes",
    "comments": "comments",
    "header": "headers",
    "footer": "footers",
}
_NOT_TEXT = {
    "image": "pictures",
    "chart": "charts",
    "diagramData": "diagrams",
    "oleObject": "embedded objects",
    "package": "embedded objects",
    "aFChunk": "embedded documents",
}


def read_word(path: Path, source: Source, ledger: Ledger) -> Iterator[Record]:
    """Yield a Word document's text, with a blank line between paragraphs and tabs between a table's cells."""
    import docx
    from docx.oxml import parse_xml

    asides: dict[str, list[str]] = {}
    with reading_as(path, "a Word document"):
        document = docx.Document(as_transitional(path))
        _drop_hidden_runs(document, ledger)
        paragraphs = list(_blocks(document.element.body))
        _note_headings(document, ledger)
        for link in document.part.rels.values():
            kind = link.reltype.rpartition("/")[2]
            if kind in _ASIDES:
                asides.setdefault(_ASIDES[kind], []).extend(_blocks(parse_xml(link.target_part.blob)))
            elif kind in _NOT_TEXT:
                name_pictures(ledger, _NOT_TEXT[kind])
        if document.element.xpath("//w:sym"):
            ledger.cannot_use("part", "symbols", "they are drawn from a symbol font, and are not letters")
    yield from document_records([*paragraphs, *admitted(asides, ledger)], ledger)


def _note_headings(document: Any, ledger: Ledger) -> None:
    """Note the paragraphs in Word's own styles for headings, whose names are stored in English in every language."""
    styles = (style for style in document.styles.element.xpath("w:style") if style.name_val)
    levels = {style.styleId: _HEADING_LEVELS.get(style.name_val.lower()) for style in styles}
    for paragraph in document.element.xpath("//w:p[w:pPr/w:pStyle]"):
        if (level := levels.get(paragraph.style)) is not None:
            ledger.note_heading("".join(_inline(paragraph, [])), level)


def _drop_hidden_runs(document: Any, ledger: Ledger) -> None:
    """Remove the runs that are formatted as hidden, directly or by a style, unless the user asked for them."""
    hides = "w:rPr/w:vanish[not(@w:val='0' or @w:val='false' or @w:val='off')]"
    styles = set(document.styles.element.xpath(f"w:style[{hides}]/@w:styleId"))
    runs = document.element.xpath(f"//w:r[{hides}]")
    for run in document.element.xpath("//w:r[not(w:rPr/w:vanish)]") if styles else ():
        if not styles.isdisjoint(run.xpath("w:rPr/w:rStyle/@w:val | ancestor::w:p[1]/w:pPr/w:pStyle/@w:val")):
            runs.append(run)
    if drops_hidden((run.text for run in runs), ledger):
        for run in runs:
            run.getparent().remove(run)


def _blocks(element: Any) -> Iterator[str]:
    """Yield the text of each paragraph and table. A text box's paragraphs follow the one that it is anchored in."""
    for child in element:
        name = local_name(child)
        if name == "p":
            boxes: list[Any] = []
            yield "".join(_inline(child, boxes))
            for box in boxes:
                yield from _blocks(box)
        elif name == "tbl":
            rows = (row.xpath("./w:tc | ./w:sdt//w:tc") for row in child.xpath("./w:tr | ./w:sdt//w:tr"))
            yield "\n".join("\t".join(" ".join(_blocks(cell)) for cell in cells) for cells in rows)
        elif name in ("oMath", "oMathPara"):
            yield linear(child)
        elif name not in _NOT_SHOWN:
            yield from _blocks(child)


def _inline(element: Any, boxes: list[Any]) -> Iterator[str]:
    """Yield the runs and equations of a paragraph, and add its text boxes to `boxes`."""
    for child in element:
        name = local_name(child)
        if name == "oMath":
            yield linear(child)
        elif name == "oMathPara":  # displayed on a line of its own
            before, after = (sibling is not None and local_name(sibling) == "r" for sibling in _siblings(child))
            yield "\n" * before + linear(child) + "\n" * after
        elif name == "txbxContent":
            boxes.append(child)
        elif name not in _NOT_SHOWN:
            if name == "r":
                starts_a_superscript = _is_raised(child) and not _is_raised(child.getprevious())
                yield raised(child.text or "") if starts_a_superscript else child.text or ""
            yield from _inline(child, boxes)


def _is_raised(run: Any) -> bool:
    position = None if run is None else run.find("{*}rPr/{*}vertAlign")
    return position is not None and "superscript" in position.attrib.values()


def _siblings(element: Any) -> tuple[Any, Any]:
    return element.getprevious(), element.getnext()
