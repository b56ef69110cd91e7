"""Read web archives: the extracted text of a WET file, or the visible text of WARC pages."""

import re
import warnings
from collections.abc import Iterator
from email.message import Message
from typing import IO, Any

from bs4 import BeautifulSoup, ParserRejectedMarkup, Tag, UnicodeDammit, UnusualUsageWarning
from bs4.element import NavigableString
from warcio.archiveiterator import WARCIterator
from warcio.exceptions import ArchiveLoadFailed

from mixlab.data.reading import records
from mixlab.data.reading.opening import BoundedReader, DamagedFileError
from mixlab.data.reading.records import DroppedDocument, Record

_HTML = ("text/html", "application/xhtml+xml")
_HIDDEN = ("script", "style", "noscript", "template", "svg")
_BLOCKS = {
    *("p", "div", "br", "hr", "pre", "blockquote", "title", "h1", "h2", "h3", "h4", "h5", "h6"),
    *("ul", "ol", "li", "dl", "dt", "dd", "table", "tr", "caption", "figcaption", "form", "option"),
    *("section", "article", "header", "footer", "nav", "aside", "main", "address"),
}
_SPACES = re.compile(r"[ \t\r\n]+")
_FIELDS = {
    "id": "WARC-Record-ID",
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}


def warc_pages(stream: IO[bytes], label: str) -> Iterator[Record]:
    """Yield a record for each page. Requests and the crawler's own records are not counted."""
    archive, number = WARCIterator(BoundedReader(stream)), 0
    try:
        for record in archive:
            if record.length is None:
                raise DamagedFileError("a record has no length")
            page = None
            if record.rec_type in ("conversion", "response", "resource"):
                page = _page(record, number := number + 1, label)
            archive.read_to_end()
            if record.raw_stream.limit or archive.err_count:
                raise DamagedFileError("a record is not as long as it says")
            if page:
                yield Record(number, f"page {number}", page)
    except (ArchiveLoadFailed, AttributeError):  # A response without a URL raises AttributeError.
        raise DamagedFileError(f"the record after page {number} has no valid header") from None


def _page(record: Any, number: int, label: str) -> dict[str, str] | DroppedDocument:
    http, declared = record.http_headers, Message()
    fields = {k: v for k, name in _FIELDS.items() if (v := record.rec_headers.get_header(name))}
    name = fields.get("id", str(number))
    declared["Content-Type"] = (http or record.rec_headers).get_header(
        "Content-Type", "text/html" if http else "text/plain"
    )
    if http and http.get_statuscode() != "200":
        return DroppedDocument(name, "http_error", http.statusline)
    if (media := declared.get_content_type()) not in (*_HTML, "text/plain"):
        return DroppedDocument(name, "not_text", media)
    if len(body := record.content_stream().read(records.MAX_DOCUMENT + 1)) > records.MAX_DOCUMENT:
        raise records.too_long_error(f"{label}, page {number}")
    if record.rec_type == "conversion":
        text = body.decode(errors="replace")
    else:
        charsets = [declared.get_content_charset() or "utf-8"]
        text = UnicodeDammit(body, charsets, is_html=media in _HTML).unicode_markup or ""
    if "\0" in text[:8192] and http:
        return DroppedDocument(name, "not_text", http.get_header("Content-Encoding", media))
    try:
        return fields | {"text": _visible_text(text) if media in _HTML else text}
    except ParserRejectedMarkup:
        return DroppedDocument(name, "not_text", "its HTML cannot be parsed")


def _visible_text(html: str) -> str:
    """Return a page's text with one line per block. Only preformatted text keeps its spacing."""
    with warnings.catch_warnings(action="ignore", category=UnusualUsageWarning):
        page = BeautifulSoup(html, "html.parser")
    pieces: list[str] = []
    pending: list[tuple[object, bool]] = [(page, False)]  # Pages nest too deeply to recurse.
    while pending:
        node, preformatted = pending.pop()
        if isinstance(node, Tag) and node.name not in _HIDDEN:
            edge = "\n" if node.name in _BLOCKS else " " if node.name in ("td", "th") else ""
            inside = (edge, *reversed(node.contents), edge)
            pending += ((child, preformatted or node.name == "pre") for child in inside)
        elif type(node) is NavigableString and not preformatted:
            words = _SPACES.sub(" ", node)
            at_start = not pieces or pieces[-1][-1] in " \n"
            pieces += filter(None, [words.lstrip(" ") if at_start else words])
        # This leaves out comments and declarations.
        elif type(node) in (str, NavigableString) and node:
            pieces.append(str(node))
    return "\n".join(filter(None, map(str.rstrip, "".join(pieces).split("\n"))))
