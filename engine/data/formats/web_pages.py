"""Reads saved web pages and EPUB books, whose chapters are web pages. html-text lays out their words."""

import posixpath
import re
import zipfile
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from trickletune.engine.data.formats.documents import document_records, name_pictures, raised
from trickletune.engine.data.formats.encodings import open_text
from trickletune.engine.data.formats.equations import linear_mathml
from trickletune.engine.data.formats.packages import open_package, parse_xml
from trickletune.engine.data.formats.records import Record, excerpt, reading_as
from trickletune.engine.data.ledger import Ledger
from trickletune.engine.errors import UserError
from trickletune.engine.settings import Source

_NOT_WORDS = ("title", "script", "style", "template", "noscript", "iframe", "annotation", "annotation-xml")
_PICTURES = ("img", "svg", "canvas", "video", "audio", "object")
_OUTSIDE_THE_ARTICLE = "[not(ancestor::article or ancestor::main or ancestor::section or ancestor::blockquote)]"
_ASIDES = {
    "navigation": "//nav | //*[@role='navigation' or @role='search' or @role='menu'] | //button | //select",
    "headers": f"//header[not(.//h1 or .//h2)]{_OUTSIDE_THE_ARTICLE} | //*[@role='banner' or @title='header']",
    "footers": f"//footer{_OUTSIDE_THE_ARTICLE} | //*[@role='contentinfo' or @title='footer']",
    "hidden text": "/*/*//*[@hidden or contains(translate(@style, ' ', ''), 'display:none')]",
    "readings above characters": "//ruby//rt | //ruby//rp",
    "page numbers": "//*[@role='doc-pagebreak' or @*[name()='epub:type']='pagebreak'][string-length() < 20]",
}
_BLOCKS = {"section", "address", "caption", "center", "summary", "hgroup"}
# html-text puts a space around every element and closes up white space. So inline elements are unwrapped, and the
# white space that matters is carried through as noncharacters.
_KEPT_SPACES = {" ": "\ufdd1", "\t": "\ufdd2", "\n": "\ufdd3"}
_HIDE_SPACES = str.maketrans(_KEPT_SPACES)
_SHOW_SPACES = str.maketrans({mark: space for space, mark in _KEPT_SPACES.items()})
_EMPTY_XHTML_ELEMENT = re.compile(r"<(title|script|style|textarea|iframe)\b([^<>]*)/>")


def read_web_page(path: Path, source: Source, ledger: Ledger) -> Iterator[Record]:
    """Yield the words of a web page."""
    with open_text(path, source.encoding, ledger) as file:
        markup = file.read()
    with reading_as(path, "a web page"):
        text = _words(markup, ledger)
    yield from document_records([text], ledger)


def read_epub(path: Path, source: Source, ledger: Ledger) -> Iterator[Record]:
    """Yield a book's chapters as one text, in the order of its spine."""
    with reading_as(path, "an EPUB book"), open_package(path) as archive:
        encrypted = _encrypted(archive)
        chapters = []
        for name, is_in_spine in _pages(archive, ledger):
            if name in encrypted:
                raise UserError(f"{path.name} is copy-protected (DRM), so its text cannot be read. Choose another.")
            if is_in_spine or ledger.admits("part", name, "it is outside the book's reading order"):
                content = archive.read(name)
                is_utf16 = content.startswith((BOM_UTF16_LE, BOM_UTF16_BE))  # EPUB allows only that and UTF-8
                chapters.append(_words(content.decode("utf-16" if is_utf16 else "utf-8-sig"), ledger))
    yield from document_records(chapters, ledger)


def _pages(archive: zipfile.ZipFile, ledger: Ledger) -> list[tuple[str, bool]]:
    """Return the name of each page of a book, and whether it is in the reading order. Those that are come first."""
    package_name = parse_xml(archive.read("META-INF/container.xml")).find(".//{*}rootfile").get("full-path")
    package = parse_xml(archive.read(package_name))
    pages = {}
    for item in package.iterfind("{*}manifest/{*}item"):
        if item.get("media-type", "").startswith("image/"):
            name_pictures(ledger)
        else:
            name = posixpath.normpath(posixpath.join(posixpath.dirname(package_name), unquote(item.get("href"))))
            pages[item.get("id")] = name, "html" in item.get("media-type", "")
    references = package.iterfind("{*}spine/{*}itemref")
    spine = {entry.get("idref"): entry.get("linear") != "no" for entry in references if entry.get("idref") in pages}
    others = {key: False for key, (_, is_html) in pages.items() if is_html and key not in spine}
    return [(pages[key][0], is_linear) for key, is_linear in (spine | others).items()]


def _encrypted(archive: zipfile.ZipFile) -> set[str]:
    """Return the names of a book's encrypted files. A book without copy protection may still encrypt its fonts."""
    if "META-INF/encryption.xml" not in archive.namelist():
        return set()
    references = parse_xml(archive.read("META-INF/encryption.xml")).iter("{*}CipherReference")
    return {unquote(reference.get("URI", "")) for reference in references}


def _words(markup: str, ledger: Ledger) -> str:
    """Return a page's text, without its scripts and styles, and without what surrounds it unless that is asked for."""
    import html_text
    from lxml import etree, html

    parser = html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    page = etree.fromstring(_EMPTY_XHTML_ELEMENT.sub(r"<\1\2></\1>", markup).encode() or b" ", parser)
    if fatal := parser.error_log.filter_from_fatals():  # the parser has stopped there, and dropped the rest
        raise ValueError(fatal[0].message)
    if page is None:
        return ""
    etree.strip_elements(page, *_NOT_WORDS, with_tail=False)
    _drop_asides(page, ledger)
    if next(page.iter(*_PICTURES), None) is not None:
        name_pictures(ledger)
        etree.strip_elements(page, *_PICTURES, with_tail=False)
    _keep_layout(page)
    for heading in page.iter("h1", "h2", "h3", "h4", "h5", "h6"):
        ledger.note_heading(heading.text_content(), int(heading.tag[1]))
    lines = html_text.NEWLINE_TAGS | _BLOCKS
    inline = {element.tag for element in page.iterdescendants()} - lines - html_text.DOUBLE_NEWLINE_TAGS
    etree.strip_tags(page, *inline)
    text: str = html_text.etree_to_text(page, newline_tags=lines)
    return re.sub(" ?\ufdd2 ?", "\ufdd2", text).translate(_SHOW_SPACES)


def _drop_asides(page: Any, ledger: Ledger) -> None:
    for name, query in _ASIDES.items():
        elements = [element for element in page.xpath(query) if element.getparent() is not None]
        first = next(filter(None, (excerpt(" ".join(element.itertext())) for element in elements)), "")
        if first and not ledger.admits("part", name, f"such as {first!r}"):
            for element in elements:
                element.drop_tree()


def _keep_layout(page: Any) -> None:
    """Mark what plain text would lose: the spaces of code, the cells of a table, formulas and exponents."""
    for formula in page.xpath("//math"):
        typed = formula.get("alttext") or linear_mathml(formula)
        formula.clear(keep_tail=True)
        formula.text = typed
    for exponent in page.xpath("//sup[not(*) and not(ancestor::a)]"):
        exponent.text = raised(exponent.text or "")
    for paragraph in page.xpath("//*[self::td or self::th][count(*) = 1]/p"):  # as office programs fill a cell
        paragraph.drop_tag()
    for cell in page.xpath("//td[preceding-sibling::*[1]] | //th[preceding-sibling::*[1]]"):
        cell.text = _KEPT_SPACES["\t"] + (cell.text or "")
    for code in page.xpath("//pre[not(ancestor::pre)]"):
        for line_break in code.iter("br"):
            line_break.text = "\n"
        text = code.text_content().strip("\n")
        code.clear(keep_tail=True)
        code.text = text.translate(_HIDE_SPACES)
