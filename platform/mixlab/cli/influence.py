"""The command `mixlab influence`, which finds the training documents behind a completion."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from mixlab.cli.options import Json, option, parse_options, show
from mixlab.cli.views import printable, say, say_progress
from mixlab.data.reading.records import has_surrogate
from mixlab.errors import InputError
from mixlab.influence.settings import InfluenceSettings, Query
from mixlab.outputs import require_new, write_new

app = typer.Typer()

AROUND = 60  # An excerpt has this many tokens on each side.


def _excerpt(document: dict[str, Any]) -> Text:
    """Return the text around the most influential token, with influential tokens in brackets."""
    if not (tokens := document["tokens"]):
        return Text(repr(document["text"][:300]))
    best = max(range(len(tokens)), key=lambda place: tokens[place]["score"])
    bar, text, was_marked = tokens[best]["score"] / 4, Text(), False
    end: dict[str, Any] = {"text": "", "score": 0}
    for token in [*tokens[max(0, best - AROUND) : best + AROUND], end]:
        marked = token["score"] >= bar > 0
        text.append("" if marked == was_marked else "«" if marked else "»", "bold")
        shown = token["text"] if token["text"].isprintable() else repr(token["text"])[1:-1]
        text.append(shown, "bold reverse" if (was_marked := marked) else "")
    return text


def _view(found: dict[str, Any]) -> None:
    for rank, document in enumerate(found["documents"], 1):
        where = f"{document['source']} {printable(document['id'])}"
        span = f"tokens {document['start']:,}-{document['end']:,}"
        say(f"{rank}. {document['score']:+.4g}  {where}, {span}", _excerpt(document), "")
    say(*found["notes"])


def _progress(message: dict[str, Any]) -> None:
    if line := message.get("parts"):
        say_progress(line)


@app.command()
def influence(
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="A run's id.")],
    prompt: Annotated[str, option("The text that the model is given.")],
    completion: Annotated[str, option("The text that follows, with any space before it.")],
    top: Annotated[int, option("The number of documents to list.")] = 10,
    method: Annotated[str | None, option("The method: ekfac, gradient or bm25.")] = None,
    sample: Annotated[int | None, option("How many sequences to score (default: all).")] = None,
    fit: Annotated[int | None, option("How many sequences to fit the curvature to.")] = None,
    rank: Annotated[int | None, option("The rank of the query's gradient.")] = None,
    damping: Annotated[
        float | None, option("The damping, as a share of the mean curvature.")
    ] = None,
    ids: Annotated[
        Path | None, option("A new folder for the ids, as SOURCE.txt for `opt_out`.")
    ] = None,
    phase: Annotated[str | None, option("The run's phase (default: its last).")] = None,
    as_json: Json = False,
) -> None:
    """List the training documents that did most to make a completion likely."""
    from mixlab.local.influence import trace_completion

    given = {"top": top, "method": method, "sample": sample, "fit": fit, "rank": rank}
    settings = parse_options(InfluenceSettings, given | {"damping": damping})
    if has_surrogate(prompt + completion):
        raise InputError("The query is not UTF-8. Convert it.")
    if ids:
        require_new(ids, "--ids")
    query = Query(prompt=prompt, completion=completion)
    found = trace_completion(run_id, phase, query, settings, _progress)
    for source in {document["source"] for document in found["documents"]} if ids else ():
        own = (f"{each['id']}\n" for each in found["documents"] if each["source"] == source)
        write_new(Path(ids or "", f"{source}.txt"), "".join(own))
    show(found, as_json, lambda: _view(found))
