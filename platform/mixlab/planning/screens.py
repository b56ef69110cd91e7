"""What a study's arms, taken together, redact or may not use of each source.

A source that the plan's survey reads whole is searched now, so that only real changes enter keys.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mixlab.data.cleaning import CLEANERS
from mixlab.data.cleaning.screening import Screener
from mixlab.data.reading.records import Document
from mixlab.data.size_estimate import sample_documents
from mixlab.data.split import NO_HOLD_OUT, HoldOutRule
from mixlab.files import json_digest
from mixlab.steps.data.clean import Clean, redact_fields
from mixlab.steps.data.documents import ReadDocuments
from mixlab.steps.data.screen import Screen
from mixlab.steps.step import key_fields, step_key
from mixlab.storage.memo import memoized

MOST_SEARCHED = 16  # cleaners, each of which takes a pass over the source


class Screens(NamedTuple):
    """For each part of a source, None if that is known to stay as it is."""

    train: Screen | None = None
    held_out: Screen | None = None
    whole: Screen | None = None


def _is_small(source: ReadDocuments) -> bool:
    return bool(source.files) and source.survey().is_exact


def _documents(source: ReadDocuments) -> Iterator[Document]:
    return sample_documents(source.files, source.reader())


def find_screens(source: ReadDocuments, cleanings: Sequence[Clean]) -> Screens:
    order = list(CLEANERS.members)
    distinct = {
        (order.index(cleaner.kind), json_digest(key_fields(cleaner))): cleaner
        for cleaning in cleanings
        for cleaner in cleaning.cleaners
    }
    if not (cleaners := tuple(distinct[key] for key in sorted(distinct))):
        return Screens()
    lists = {digest: files for cleaning in cleanings for digest, files in cleaning.lists.items()}
    train = held_out = settings = json_digest(key_fields(cleaners))
    if len(cleaners) <= MOST_SEARCHED and _is_small(source):
        rule = (
            HoldOutRule(source.share, source.has_repositories) if source.hold_out else NO_HOLD_OUT
        )
        train, held_out = memoized(
            f"screened/{step_key(source, {})}/{settings}",
            lambda: Screener(cleaners, lists).change_digests(_documents(source), rule),
        )
    digests = (train, held_out, train + held_out)
    return Screens(
        *(Screen(digest=d, cleaners=cleaners, lists=lists) if d else None for d in digests)
    )


def with_redacted_fields(cleaning: Clean, source: ReadDocuments, fields: tuple[str, ...]) -> Clean:
    """Has it redact these fields too, unless that is known to change nothing."""
    cleaners = tuple(cleaner for cleaner in cleaning.cleaners if cleaner.redacts)
    if not (fields and cleaners):
        return cleaning
    if _is_small(source) and not memoized(
        f"redacted fields/{step_key(source, {})}/{json_digest([key_fields(cleaners), fields])}",
        lambda: any(redact_fields(each, fields, cleaners) for each in _documents(source)),
    ):
        return cleaning
    return cleaning.model_copy(update={"fields": fields})
