"""Keep only the documents whose licences a study allows."""

import re
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from mixlab.data.cleaning.cleaner import Cleaner, Judge, Verdict
from mixlab.data.reading.records import Document, first_field, look_up, normalize_key
from mixlab.settings import Flag, Text, as_list

_FIELDS = (
    "license",
    "licence",
    "licenses",
    "licences",
    "detected_licenses",
    "max_stars_repo_licenses",
)
_SPDX = re.compile(r"SPDX-License-Identifier:[ \t]*([\w.+() -]*[\w+)])")


class Licence(Cleaner):
    """Drops a document as `licence` if its licence is not allowed, or as `no_licence` if it has
    none."""

    kind: Literal["licence"] = "licence"
    allow: Annotated[tuple[Text, ...], BeforeValidator(as_list), Field(min_length=1)]
    """The allowed SPDX names, in any case. A list of licences needs all allowed, and `A OR B`
    one."""
    field: Text | None = None
    """The field that names the licence. The default is `license` or a similar name, or else the
    text's `SPDX-License-Identifier` line."""
    keep_unknown: Flag = False
    """Whether to keep documents that name no licence."""

    forbids: ClassVar[bool] = True

    def judge(self, folder: Path) -> Judge:
        allowed = set(map(normalize_key, self.allow))

        def permits(expression: object) -> bool:
            text = normalize_key(expression)
            # Brackets are not parsed, so an expression with any needs all its licences allowed.
            choices = [text] if " and " in text and "(" in text else text.split(" or ")
            return any(
                {name.strip("() ") for name in re.split(" and | or ", choice)} <= allowed
                for choice in choices
            )

        def verdict(document: Document, _: str | None) -> Verdict:
            fields, tag = document.fields, _SPDX.search(document.text, 0, 4000)
            named = look_up(fields, self.field) if self.field else first_field(fields, _FIELDS)
            if not (named := named or (tag and tag[1])):
                return None if self.keep_unknown else ("no_licence", "")
            listed = named if isinstance(named, list) else [named]
            return None if all(map(permits, listed)) else ("licence", ", ".join(map(str, listed)))

        return verdict
