"""Among simulated candidates that are all equal, the winner is reported as no better."""

import random
from statistics import fmean, stdev

import pytest

from mixlab.analysis.effects import paired_effects
from mixlab.analysis.estimates import Score
from mixlab.analysis.verdicts import Verdicts
from mixlab.planning.tuning.tuner import Tuner
from mixlab.study.search import Search

SEEDS, NOISE = (0, 1, 2), 0.02


def luck(*model):
    """A model has the same luck on the validation text and on the reported text."""
    return random.Random(repr(model)).gauss(0, NOISE)


def reported(study, search, tuning_seeds):
    tuner = Tuner(search, [*search.outline()])
    while turns := tuner.ask():
        for turn in turns:
            model = (study, tuner.candidates[turn.candidate], search.divisors[turn.rung])
            tuner.tell(turn, fmean(luck(*model, seed) for seed in tuning_seeds))
    return [luck(study, tuner.winner, 1, seed) for seed in SEEDS]


def simulate(studies, search, tuning_seeds):
    """The tuned arm's mean error, its standard error, and its share of verdicts against another."""
    means, verdicts = [], 0
    for study in range(studies):
        arms = {"fixed": [luck(study, seed) for seed in SEEDS]}
        arms["tuned"] = reported(study, search, tuning_seeds)
        scores = {
            arm: {seed: {"bpb/text": Score(2 + own[seed])} for seed in SEEDS}
            for arm, own in arms.items()
        }
        baselines = {"tuned": "fixed"}
        (effect,) = paired_effects(scores, baselines, Verdicts(scores, baselines, None))
        means.append(fmean(arms["tuned"]))
        verdicts += effect.verdict != "cannot tell"
    return fmean(means), stdev(means) / studies**0.5, verdicts / studies


GRID = {"vary": {"train.lr": [n / 1000 for n in range(1, 13)]}}


@pytest.mark.parametrize(
    "tune", [GRID, pytest.param(GRID | {"halving": 3}, marks=pytest.mark.long)]
)
def test_the_winner_is_unbiased_and_false_verdicts_stay_under_six_percent(tune):
    search = Search(**tune)
    bias, error, false_verdicts = simulate(3000, search, search.tuning_seeds)
    print(f"bias {bias:.5f} with standard error {error:.5f}, false verdicts {false_verdicts:.2%}")
    assert abs(bias) < 3 * error < NOISE / 25
    assert false_verdicts < 0.06


def test_choosing_on_the_reported_seeds_would_flatter():
    bias, _, false_verdicts = simulate(300, Search(**GRID), SEEDS)
    assert bias < -0.8 * NOISE
    assert false_verdicts > 0.06
