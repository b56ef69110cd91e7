"""Quality filters for code, after those of The Stack (arXiv 2211.15533)."""

import re
from pathlib import Path
from typing import Literal

from mixlab.data.cleaning.cleaner import Cleaner, Judge, Verdict
from mixlab.data.cleaning.prose import is_garbled
from mixlab.data.languages import has_grammar, parse
from mixlab.data.reading.records import Document
from mixlab.settings import Count, Flag

HEAD = 10  # A notice that a file is generated is looked for in this many lines.
_GENERATED = re.compile(
    r"(?i)@generated|do not edit|auto-?generated|automatically generated|generated automatically"
    r"|(?:code|file|was|is|^\W*) ?generated (?:by|from)",
    re.MULTILINE,
)
_BLOB = re.compile(r"(?<![\w+/])[A-Za-z0-9+/]{64,}|(?:(?:0x|\\x)[0-9a-fA-F]{2}[,\s]{0,12}){16,}")


class CodeQuality(Cleaner):
    """Drops code that is `generated`, `binary`, `minified` or `unparsable`."""

    kind: Literal["code"] = "code"
    max_mean_line: Count = 100
    """The mean line length above which code of over 500 characters counts as minified."""
    parse: Flag = True
    """Whether to drop code that does not parse. C is dropped only if most of it does not, since
    macros confuse a parser."""

    def judge(self, folder: Path) -> Judge:
        return self._verdict

    def _verdict(self, document: Document, language: str | None) -> Verdict:
        if language is None:
            return None
        text = document.text
        if notice := _GENERATED.search("\n".join(text[:4000].split("\n")[:HEAD])):
            return "generated", notice[0].strip()
        if is_garbled(text) or sum(map(len, _BLOB.findall(text))) > len(text) / 2:
            return "binary", "control characters, or mostly encoded data"
        mean = len(text) // (text.rstrip().count("\n") + 1)
        if len(text) > 500 and mean > self.max_mean_line:
            return "minified", f"lines average {mean} characters"
        if self.parse and has_grammar(language):
            root = parse(text.encode(), language)
            wrong = sum(n.end_byte - n.start_byte for n in root.children if n.is_error)
            if root.has_error and (language != "c" or root.is_error or 2 * wrong > root.end_byte):
                return "unparsable", f"as {language}"
        return None
