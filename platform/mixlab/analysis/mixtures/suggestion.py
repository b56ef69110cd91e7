"""Defines a proposed mixture, as `mixlab suggest --json` prints it."""

from pydantic import BaseModel, Field

from mixlab.analysis.decisions import Decision


class CrossValidation(BaseModel):
    """The quality of a regressor's predictions for held-out mixtures."""

    rmse: float
    spearman: float | None


class TargetFit(BaseModel):
    """One metric that has a weight or a limit, and what its own fit predicts."""

    metric: str
    weight: float
    """Its factor in the weighted score. It is 0 for a metric that only has a limit."""
    at_most: float | None
    at_least: float | None
    margin: float | None
    """How far inside its limit a prediction must lie, for the fit's error."""
    predicted: float
    predicted_interval: tuple[float, float]
    best_tried: float
    present: float | None
    """Its score with the present mixture: measured if that was tried, and otherwise predicted."""
    regressor: str
    cross_validation: dict[str, CrossValidation]
    predictions: list[float]


class Suggestion(BaseModel):
    metric: str
    """The metric to improve, or the formula of the weighted score. The scores here are of it."""
    shares: dict[str, float]
    proposed: bool
    """This is False if the fit is too poor for a proposal. The shares are then the best tried."""
    next_mixtures: list[dict[str, float]]
    """If there is no proposal, these are untried mixtures that bootstrap fits take for the best."""
    intervals: dict[str, tuple[float, float]]
    """The middle 95% of each share over the bootstrap fits' proposals."""
    predicted: float
    predicted_interval: tuple[float, float]
    best_tried: dict[str, float]
    """The best mixture tried, among those within the limits and `max_epochs` if there are any."""
    best_tried_score: float
    rival: dict[str, float] | None = Field(default=None, exclude=True)
    """The best mixture tried that is not the proposal, brought within `max_epochs`."""
    present: dict[str, float] | None
    """The user's present mixture, if it is known."""
    present_score: float | None
    targets: list[TargetFit]
    mixtures: int
    regressor: str
    """The chosen regressor. It is `weighted` for a weighted score, whose metrics have their own."""
    cross_validation: dict[str, CrossValidation]
    predictions: list[float] = []
    decisions: list[Decision] = []
    study: str = ""
    """The text of a study file that would confirm the proposal."""
    notes: list[str] = []
