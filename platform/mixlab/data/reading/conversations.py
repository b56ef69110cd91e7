"""A conversation as one text: what is said in each turn, with a blank line between turns."""

import re
from collections.abc import Mapping

from mixlab.data.reading.cells import parse_cell

CONVERSATION_FIELDS = (
    *("messages", "conversations", "conversation", "chat", "turns", "dialog", "dialogue"),
)
_TURN_FIELDS = ("content", "value", "text", "message", "utterance", "parts")
_SAVED_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["']""")


def conversation_text(value: object, field: str) -> str | None:
    """None if the value is no conversation. Roles, tool calls and pictures are left out."""
    if isinstance(value, str) and not _SAVED_AS_TEXT.match(value):
        return None
    is_named = field.strip().lower() in CONVERSATION_FIELDS
    if is_named and isinstance(value, str):
        value = parse_cell(value)
    elif is_named and isinstance(value, Mapping):  # as `datasets` keeps a `Sequence` of records
        value = next((value[key] for key in _TURN_FIELDS if key in value), None)
    # Under another name, a list of strings may as well be words, labels or choices.
    if not isinstance(value, list) or not (is_named or all(isinstance(t, Mapping) for t in value)):
        return None
    turns = [_turn_text(turn) for turn in value]
    return None if None in turns else "\n\n".join(filter(None, turns))


def _turn_text(turn: object) -> str | None:
    if not isinstance(turn, Mapping):
        return turn if isinstance(turn, str) else None
    said = next((turn[key] for key in _TURN_FIELDS if turn.get(key) is not None), None)
    if said is None:
        return "" if "tool_calls" in turn or any(key in turn for key in _TURN_FIELDS) else None
    if isinstance(said, list):
        parts = (part.get("text") if isinstance(part, Mapping) else part for part in said)
        return "\n".join(part for part in parts if isinstance(part, str))
    return said if isinstance(said, str) else None
