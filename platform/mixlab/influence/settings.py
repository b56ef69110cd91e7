"""The settings of influence functions, and the query whose completion is attributed."""

from typing import Literal

from pydantic import Field

from mixlab.settings import Count, Real, Settings


class Query(Settings):
    prompt: str
    completion: str
    subtask: str = ""


class InfluenceSettings(Settings):
    method: Literal["ekfac", "gradient", "bm25"] = "ekfac"
    """How documents are scored. `gradient`, a plain dot product, and `bm25` are the baselines."""
    fit: Count = 1000
    """The number of training sequences from which the curvature, or BM25's word counts, are
    estimated."""
    sample: Count | None = None
    """The number of training sequences to score, spread over the run. The default is all."""
    top: Count = Field(default=500, le=10_000)
    """The number of documents to keep for each query."""
    rank: Count = 32
    """The rank to which each matrix of a query's gradient is approximated."""
    damping: Real = Field(default=0.1, gt=0)
    """The damping that is added to the curvature, as a share of its mean in each matrix."""
