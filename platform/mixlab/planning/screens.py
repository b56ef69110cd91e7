"""What a study's arms, taken together, redact or may not use of each source.

A source that the plan's survey reads whole is searched now, so that only real changes enter keys.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mixlab.data.cleaning import CLEANERS
from mixlab.data.cleaning.screening import Screener
from mixlab.data.reading.records import Document
from mixlab.data.split import NOTHING, Rule
from mixlab.data.survey import sample_of
from mixlab.files import json_digest
from mixlab.steps.data.clean import Clean, redact_fields
from mixlab.steps.data.documents import Documents
from mixlab.steps.data.screen import Screen
from mixlab.steps.step import identity, key_of
from mixlab.storage.memo import remembered

MOST_SEARCHED = 16  # cleaners, each of which takes a pass over the source


class Screens(NamedTuple):
    """For each part of a source, None if that is known to stay as it is."""

    train: Screen | None = None
    held_out: Screen | None = None
    whole: Screen | None = None


def _is_small(source: Documents) -> bool:
    return bool(source.files) and source.survey().whole


def _documents(source: Documents) -> Iterator[Document]:
    return sample_of(source.files, source.reader())


def screens_of(source: Documents, cleanings: Sequence[Clean]) -> Screens:
    order = list(CLEANERS.members)
    distinct = {
        (order.index(cleaner.kind), json_digest(identity(cleaner))): cleaner
        for cleaning in cleanings
        for cleaner in cleaning.cleaners
    }
    if not (cleaners := tuple(distinct[key] for key in sorted(distinct))):
        return Screens()
    lists = {digest: files for cleaning in cleanings for digest, files in cleaning.lists.items()}
    train = held_out = settings = json_digest(identity(cleaners))
    if len(cleaners) <= MOST_SEARCHED and _is_small(source):
        rule = Rule(source.share, source.has_repositories) if source.hold_out else NOTHING
        train, held_out = remembered(
            f"screened/{key_of(source, {})}/{settings}",
            lambda: Screener(cleaners, lists).changes(_documents(source), rule),
        )
    digests = (train, held_out, train + held_out)
    return Screens(
        *(Screen(digest=d, cleaners=cleaners, lists=lists) if d else None for d in digests)
    )


def with_fields(cleaning: Clean, source: Documents, fields: tuple[str, ...]) -> Clean:
    """Has it redact these fields too, unless that is known to change nothing."""
    cleaners = tuple(cleaner for cleaner in cleaning.cleaners if cleaner.redacts)
    if not (fields and cleaners):
        return cleaning
    if _is_small(source) and not remembered(
        f"redacted fields/{key_of(source, {})}/{json_digest([identity(cleaners), fields])}",
        lambda: any(redact_fields(each, fields, cleaners) for each in _documents(source)),
    ):
        return cleaning
    return cleaning.model_copy(update={"fields": fields})
