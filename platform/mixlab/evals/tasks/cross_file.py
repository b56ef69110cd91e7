"""A code completion task whose answers depend on another file of the same repository."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic import Field

from mixlab.data.languages import definitions, has_grammar, language_of, parse, walk
from mixlab.data.reading.records import Document
from mixlab.errors import InputError
from mixlab.evals.items import Item, Task, Tasks
from mixlab.evals.tasks.kind import CorpusTask, Materials
from mixlab.evals.tasks.needle import Length
from mixlab.settings import Count, Text

MIN_NAME = 4
_IMPORTS = ("import", "use_", "include")


class _Definition(NamedTuple):
    document: Document
    text: str


class _NameUse(NamedTuple):
    document: Document
    name: str
    before: str
    line: str


def _uses(document: Document, language: str) -> Iterator[_NameUse]:
    """Yield the first use of each identifier in a file, outside its imports."""
    source, seen, imports_end = document.text.encode(), set(), 0
    for node in walk(parse(source, language)):
        if any(word in node.type for word in _IMPORTS):
            imports_end = max(imports_end, node.end_byte)
        elif node.type.endswith("identifier") and node.start_byte >= imports_end:
            name = source[node.start_byte : node.end_byte].decode()
            if name not in seen:
                seen.add(name)
                before = source[max(0, node.start_byte - 4096) : node.start_byte]
                line = source[node.start_byte : node.start_byte + 400].decode(errors="ignore")
                yield _NameUse(document, name, before.decode(errors="ignore"), line.splitlines()[0])


class CrossFile(CorpusTask):
    """The model completes a line that starts with a name which exactly one other file defines. The
    context holds that definition, at a random depth among other definitions of the repository."""

    scores_text = True
    judge = "greedy"

    kind: Literal["cross_file"] = "cross_file"
    text: Text
    """The path of a repository, or the name of a source whose held-out repositories are used."""
    length: Length | None = None
    """An item's length in tokens. The default is the context. Up to a quarter of it goes to the
    lines before the one to complete."""
    samples: Count = Field(default=100, le=10_000)
    """The number of items."""

    def load(self, materials: Materials) -> Tasks:
        code = [
            (d, language) for d in materials.documents if has_grammar(language := language_of(d))
        ]
        defined: dict[str, dict[str, list[_Definition]]] = defaultdict(lambda: defaultdict(list))
        for document, language in code:
            for name, start, end in definitions(source := document.text.encode(), str(language)):
                found = _Definition(document, source[start:end].decode())
                defined[document.repository][name].append(found)
        uses = [
            use
            for document, language in code
            for use in _uses(document, str(language))
            if len(known := defined[document.repository].get(use.name, [])) == 1
            and known[0].document is not document
            and len(use.name) >= MIN_NAME
        ]
        items: list[Item] = []
        for use in (uses[n] for n in materials.rng.permutation(len(uses))):
            if len(items) < self.samples:
                items += filter(
                    None, [self._item(materials, use, defined[use.document.repository])]
                )
        if not items:
            raise InputError(
                f"none of its {len(code):,} file(s) of code with a grammar uses another's function "
                "or class in a line that fits. Name a larger repository, or raise `length`."
            )
        return {"": Task(judge="greedy", items=tuple(items))}

    def _item(
        self, materials: Materials, use: _NameUse, defined: dict[str, list[_Definition]]
    ) -> Item | None:
        """Return the item for one use of a name, or None if it does not fit the length."""
        length, rng = self.length or materials.context, materials.rng

        def size(text: str) -> int:
            return len(materials.tokenizer.encode(text))

        def snippet(one: _Definition) -> str:
            text = f"{one.text}\n"
            return (
                text[: text.rfind("\n", 0, materials.characters_in(text, length // 4)) + 1] + "\n"
            )

        lines = use.before.splitlines(keepends=True)[-20:]
        while len(lines) > 1 and size("".join(lines)) > length // 4:
            del lines[0]
        question, answer, needed = "".join(lines), use.line.rstrip(), snippet(defined[use.name][0])
        room = length - 2 - sum(map(size, (question, answer, needed)))
        if room < 0 or use.name not in needed:
            return None
        others = [
            one for each in defined.values() for one in each if one.document is not use.document
        ]
        parts: list[str] = []
        for text in (snippet(others[n]) for n in rng.permutation(len(others))):
            if use.name not in text and text.strip():
                if (room := room - size(text) - 1) < 0:
                    break
                parts.append(text)
        before = "".join(parts[: rng.randint(len(parts) + 1)])
        return Item(
            id=f"{use.document.id}:{use.name}",
            context=before + needed + "".join(parts)[len(before) :],
            question=question,
            answers=(answer,),
            needle=(len(before), len(before + needed)),
        )
