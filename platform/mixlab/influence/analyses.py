"""The analyses of Ruis et al. (arXiv 2411.12580), from each query's top documents."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from mixlab.influence.settings import Query
from mixlab.influence.top_documents import TopDocuments


def analyze_influence(
    queries: Sequence[Query], tally: TopDocuments, answered: Sequence[bool]
) -> tuple[dict[str, float], dict[str, Any]]:
    """The scores, and the facts from which `source_scores` gives each source's."""
    members = defaultdict(list)
    for number, query in enumerate(queries):
        for prefix in dict.fromkeys(["", f"{query.subtask}/".lstrip("/")]):
            members[prefix].append(number)
    scores, shares, correlations = {}, {}, tally.correlations
    for prefix, own in members.items():
        scores[f"{prefix}answer_in_top"] = fmean(answered[number] for number in own)
        pairs = defaultdict(list)
        for a, b in itertools.combinations(own, 2):
            if not math.isnan(correlations[a, b]):
                across = queries[a].subtask != queries[b].subtask
                pairs[f"{prefix}correlation" + "_across" * across].append(correlations[a, b])
        scores |= {name: fmean(values) for name, values in pairs.items()}
        if each := [found for number in own if (found := _shares(tally, number))]:
            shares[prefix] = {str(n): fmean(one.get(n, 0) for one in each) for n in tally.tokens}
    total = sum(tally.tokens.values())
    mixture = {str(source): tokens / total for source, tokens in tally.tokens.items()}
    return scores, {"shares": shares, "mixture": mixture, "tokens": total}


def _shares(tally: TopDocuments, query: int) -> dict[int, float]:
    sums: Counter[int] = Counter()
    for score, origin in tally.top[query]:
        sums.update({origin.source: max(0, score)})
    return {source: part / sums.total() for source, part in sums.items() if part}


def source_scores(facts: Mapping[str, Any], source: int) -> dict[str, float]:
    """Its share of the top documents' positive influence, and that over its share of the tokens."""
    scores: dict[str, float] = {}
    for prefix, shares in facts["shares"].items():
        if (share := shares.get(str(source))) is not None:
            scores |= {
                f"{prefix}share": share,
                f"{prefix}lift": share / facts["mixture"][str(source)],
            }
    return scores
