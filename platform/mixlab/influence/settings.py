"""How influence is traced."""

from typing import Literal

from pydantic import Field

from mixlab.settings import Count, Real, Settings


class Query(Settings):
    prompt: str
    completion: str
    subtask: str = ""


class InfluenceSettings(Settings):
    method: Literal["ekfac", "gradient", "bm25"] = "ekfac"
    """`gradient`, a plain dot product, and `bm25` are the baselines."""
    fit: Count = 1000
    """Training sequences from which the curvature, or BM25's counts of words, are estimated."""
    sample: Count | None = None
    """Training sequences to score, spread over the run. By default all."""
    top: Count = Field(default=500, le=10_000)
    """Documents to keep for each query."""
    rank: Count = 32
    """Of each matrix of a query's gradient."""
    damping: Real = Field(default=0.1, gt=0)
    """Added to the curvature, as a share of its mean in that matrix."""
