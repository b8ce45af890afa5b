"""Reads LibreOffice's documents (.odt) and spreadsheets (.ods), which store each cell's text as it is shown."""

import io
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from trickletune.engine.data.formats.documents import admitted, document_records, drops_hidden, name_pictures, raised
from trickletune.engine.data.formats.equations import linear_mathml
from trickletune.engine.data.formats.packages import local_name, open_package, parse_xml
from trickletune.engine.data.formats.records import MAX_ROW_CHARACTERS, Record, locked, reading_as
from trickletune.engine.data.formats.sheets import NOT_CALCULATED, Fault, Sheet, error_cell
from trickletune.engine.data.ledger import Ledger
from trickletune.engine.settings import Source

_PARAGRAPHS = ("text:p", "text:h")
_ROWS = "table:table-row | *[not(self::table:table-row)]//table:table-row[not(ancestor::table:table-cell)]"
_OUT_OF_LINE = ("text:note", "office:annotation", "text:tracked-changes", "svg:title", "svg:desc")
_ASIDES = {
    "footnotes": "//text:note[not(@text:note-class='endnote')]/text:note-body",
    "endnotes": "//text:note[@text:note-class='endnote']/text:note-body",
    "comments": "//office:annotation",
}
_MARGINS = {
    "headers": "//style:master-page/*[starts-with(local-name(), 'header')]",
    "footers": "//style:master-page/*[starts-with(local-name(), 'footer')]",
}
_EXTRAS = {"comments": ".//office:annotation", "pictures, charts and text boxes": ".//draw:*"}
_ERROR = re.compile(r"#(N/A|NAME\?|[A-Z/0]+!)|Err:\d+")
_VALUES = ("office:string-value", "office:value", "office:date-value", "office:time-value", "office:boolean-value")


def _open(path: Path) -> tuple[Any, set[str]]:
    """Return a document, and the names of its parts."""
    from odfdo import Document

    with open_package(path) as archive:
        names = set(archive.namelist())
        if "META-INF/manifest.xml" in names and b"encryption-data" in archive.read("META-INF/manifest.xml"):
            raise locked(path)
    return Document(io.BytesIO(path.read_bytes())), names


def read_odt(path: Path, source: Source, ledger: Ledger) -> Iterator[Record]:
    """Yield a document's text, laid out as that of a Word document is."""
    with reading_as(path, "a LibreOffice document"):
        document, names = _open(path)
        _write_out_formulas(document.body, path, ledger)
        _mark_exponents(document.body)
        _drop_hidden_text(document.body, [document.styles.root] if "styles.xml" in names else [], ledger)
        if document.body.get_elements("//draw:image[not(../draw:object)]"):
            name_pictures(ledger)
        paragraphs = list(_blocks(document.body))
        for heading in document.body.get_elements("//text:h"):
            ledger.note_heading(heading.inner_text, heading.get_attribute_integer("text:outline-level") or 1)
        asides = {name: _blocks_at(document.body, query) for name, query in _ASIDES.items()}
        if "styles.xml" in names:
            asides |= {name: _blocks_at(document.styles.root, query) for name, query in _MARGINS.items()}
    yield from document_records([*paragraphs, *admitted(asides, ledger)], ledger)


def _write_out_formulas(body: Any, path: Path, ledger: Ledger) -> None:
    """Give each embedded formula its typed form, such as "a over b", as its text."""
    with open_package(path) as archive:
        names = set(archive.namelist())
        for embedded in body.get_elements("//draw:object | //draw:object-ole"):
            name = f"{embedded.get_attribute_string('xlink:href')}/content.xml".removeprefix("./")
            content = parse_xml(archive.read(name)) if name in names else None
            if content is not None and local_name(content) == "math":
                embedded.text = content.findtext("{*}semantics/{*}annotation") or linear_mathml(content)
            else:
                name_pictures(ledger, "embedded objects")


def _mark_exponents(body: Any) -> None:
    query = "//style:style[style:text-properties[starts-with(@style:text-position, 'super')]]"
    styles = {style.get_attribute_string("style:name") for style in body.get_elements(query)}
    for span in body.get_elements("//text:span[not(*)]") if styles else ():
        if span.get_attribute_string("text:style-name") in styles:
            span.text = raised(span.text)


def _drop_hidden_text(body: Any, style_sheets: list[Any], ledger: Ledger) -> None:
    """Remove the hidden sections, and the text whose style hides it, unless the user asked for them."""
    query = "//style:style[style:text-properties/@text:display='none']"
    hiding = [style for root in (body, *style_sheets) for style in root.get_elements(query)]
    styles = {style.get_attribute_string("style:name") for style in hiding}
    hidden = body.get_elements("//text:section[@text:display='none']")
    for element in body.get_elements("//text:span | //text:p | //text:h") if styles else ():
        if element.get_attribute_string("text:style-name") in styles:
            hidden.append(element)
    if drops_hidden((_inline(element, []) for element in hidden), ledger):
        for element in hidden:
            element.delete()


def _blocks_at(root: Any, query: str) -> list[str]:
    return [block for element in root.get_elements(query) for block in _blocks(element)]


def _blocks(element: Any) -> Iterator[str]:
    """Yield the text of each paragraph and table. A text box's paragraphs follow the one that it is anchored in."""
    for child in element.children:
        tag = child.tag
        if tag in _PARAGRAPHS:
            inner: list[str] = []
            yield _inline(child, inner)
            yield from inner
        elif tag == "table:table":
            rows = child.get_elements("table:table-row | */table:table-row")
            cells = (row.get_elements("table:table-cell") for row in rows)
            yield "\n".join("\t".join(" ".join(_blocks(cell)) for cell in row) for row in cells)
        elif tag not in _OUT_OF_LINE:
            yield from _blocks(child)


def _inline(element: Any, inner: list[str]) -> str:
    """Return the text of a paragraph, and add that of the text boxes and shapes in it to `inner`."""
    pieces = [element.text]
    for child in element.children:
        tag = child.tag
        if tag == "text:s":
            pieces.append(" " * min(_count(child, "text:c"), MAX_ROW_CHARACTERS))
        elif tag in ("text:tab", "text:line-break"):
            pieces.append("\t" if tag == "text:tab" else "\n")
        elif tag.startswith("draw:") and child.get_elements("text:p | text:h | text:list | table:table"):
            inner.extend(_blocks(child))
        elif tag not in (*_OUT_OF_LINE, "office:binary-data"):
            pieces.append(_inline(child, inner))
        pieces.append(child.tail or "")
    return "".join(pieces)


def _count(element: Any, attribute: str) -> int:
    return int(element.get_attribute_string(attribute) or 1)


def load_ods(path: Path) -> list[Sheet]:
    """Return the sheets of a spreadsheet."""
    body = _open(path)[0].body
    hidden_styles = body.get_elements("//style:style[style:table-properties/@table:display='false']")
    hidden = {style.get_attribute_string("style:name") for style in hidden_styles}
    return [_sheet(table, hidden) for table in body.get_elements("table:table")]


def _sheet(table: Any, hidden_styles: set[str]) -> Sheet:
    """Read one sheet. Equal rows and cells are stored once with a count, and the empty ones are never spelled out."""
    sheet = Sheet(
        table.get_attribute_string("table:name"), table.get_attribute_string("table:style-name") in hidden_styles
    )
    sheet.extras = {extra for extra, query in _EXTRAS.items() if table.get_elements(query)}
    merged = []
    top, filled = 1, 0
    for row in table.get_elements(_ROWS):
        height, left = _count(row, "table:number-rows-repeated"), 1
        for cell in row.children:
            width = _count(cell, "table:number-columns-repeated")
            if cell.tag == "table:table-cell" and (value := _cell_value(cell)):
                filled += height * width
                sheet.check_size(filled)
                for number, column in product(range(top, top + height), range(left, left + width)):
                    sheet.put(number, column, value)
                if (span := _count(cell, "table:number-rows-spanned")) > 1:
                    merged += [(top, top + span - 1, column) for column in range(left, left + width)]
            left += width
        top += height
    sheet.merge(merged)
    return sheet


def _cell_value(cell: Any) -> str | Fault:
    """Return the text that a cell shows or, if the program that wrote it stored none, its bare value."""
    paragraphs = [_inline(child, []) for child in cell.children if child.tag in _PARAGRAPHS]
    text = "\n".join(paragraphs) or next(filter(None, map(cell.get_attribute_string, _VALUES)), "")
    if cell.get_attribute_string("table:formula"):
        if _ERROR.fullmatch(text):
            return error_cell(text)
        if not text and not paragraphs:
            return NOT_CALCULATED
    return text.strip() if cell.get_attribute_string("office:value") else text  # a number's format may pad it
