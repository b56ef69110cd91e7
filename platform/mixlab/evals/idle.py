"""Which settings of an evaluation could not change its result."""

from collections.abc import Collection

from mixlab.evals.items import GENERATIVE_JUDGES
from mixlab.evals.settings import Scoring


def ineffective_settings(
    scoring: Scoring, judges: Collection[str] | None, *, draws: bool
) -> dict[str, str]:
    """Why each one that is set has no effect. `judges` is None where they are not known yet, and
    `draws` says whether the task's items or its fine-tuning follow the seed."""
    idle = {}
    if not scoring.generate or not (judges is None or {*judges} & {*GENERATIVE_JUDGES}):
        cause = "its answers are scored by likelihood, and none is written"
        idle = {key: cause for key in ("max_tokens", "temperature") if getattr(scoring, key)}
    if scoring.seed is not None and not (draws or scoring.is_random):
        idle["seed"] = "nothing in it is drawn by the seed, not even the sample of a `limit`"
    return idle
