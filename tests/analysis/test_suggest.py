import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from sqlalchemy import select

import mixlab
from mixlab.analysis.metric_names import higher_is_better
from mixlab.analysis.mixtures import search as mixture_search
from mixlab.analysis.mixtures.fits import MixtureScores
from mixlab.analysis.mixtures.regressors import mixing_law
from mixlab.analysis.mixtures.tables import MixtureTables
from mixlab.analysis.mixtures.targets import MixtureTargets
from mixlab.errors import InputError
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import RunRow
from mixlab.report.suggestion import SuggestionGoal, suggest_from_study, suggest_from_tables
from tests.commands import as_json
from tests.examples import SHARED_TASKS, TWO_PERCENT, recorded, write_study

BEST = {"web": 0.5, "code": 0.3, "books": 0.15, "forum": 0.05}
REGMIX = SHARED_TASKS.parent / "regmix"


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """Losses are least at BEST, and are listed in another order than the mixtures."""
    monkeypatch.setattr(mixture_search, "RESAMPLES", 20)
    draw = np.random.default_rng(0)
    shares = pd.DataFrame(draw.dirichlet(np.ones(4), 80), columns=[*BEST])
    loss = 3 + ((shares - [*BEST.values()]) ** 2).sum(axis=1) + draw.normal(0, 0.002, 80)
    shares.round(3).to_csv(tmp_path / "m.csv")
    pd.DataFrame({"val/loss": loss, "accuracy": 4 - loss})[::-1].to_csv(tmp_path / "l.csv")
    return tmp_path / "m.csv", tmp_path / "l.csv"


@pytest.mark.parametrize("metric", ["loss", "accuracy"])
def test_a_planted_optimum_is_recovered(tables, metric):
    found = suggest_from_tables(*tables, SuggestionGoal(metric=metric))
    print(found.shares, found.intervals)
    assert found.shares == pytest.approx(BEST, abs=0.03)
    assert sum(found.shares.values()) == pytest.approx(1)
    assert all(
        low - 0.01 <= BEST[name] <= high + 0.01 for name, (low, high) in found.intervals.items()
    )
    assert found.regressor == "gaussian_process"


def test_a_proposal_keeps_to_max_epochs(tables):
    goal = SuggestionGoal(metric="loss", tokens="1B", available={"code": "50M"}, max_epochs=2)
    found = suggest_from_tables(*tables, goal)
    assert 0.09 < found.shares["code"] <= 0.1
    assert max(found.intervals["code"][1], found.best_tried["code"]) <= 0.1
    with pytest.raises(InputError, match=r"can fill only 16\.0%"):
        suggest_from_tables(
            *tables, SuggestionGoal(metric="loss", tokens=100, available=dict.fromkeys(BEST, 1))
        )


@pytest.mark.parametrize(
    ("name", "higher"),
    [
        *((name, True) for name in ("acc_norm", "acc,none", "pass@1", "piqa/accuracy/step-100")),
        *((name, False) for name in ("bpb/text/step-5", "val/loss", "word_perplexity,none")),
        *((name, None) for name in ("score", "pile_cc", "neg_likelihood", "acc_drop", "bpb/acc")),
    ],
)
def test_a_direction_is_known_only_from_a_plain_name(name, higher):
    assert higher_is_better(name) is higher


def test_an_unknown_metric_needs_a_direction(tables):
    mixtures, losses = tables
    losses.write_text(losses.read_text().replace("accuracy", "quality"))
    with pytest.raises(InputError, match="Add --maximize or --minimize"):
        suggest_from_tables(mixtures, losses, SuggestionGoal(metric="quality"))


def test_a_gain_within_the_fits_error_is_no_proposal(monkeypatch):
    monkeypatch.setattr(mixture_search, "RESAMPLES", 5)
    draw = np.random.default_rng(0)
    shares = draw.dirichlet(np.ones(4), 16)
    losses = 4 + 0.3 * shares[:, 0] + draw.normal(0, 0.13, 16)
    best = shares[losses.argmin()]
    # A mixture that is better still in one seed, and diverges in the other.
    shares, losses = np.r_[shares, [[0.25] * 4] * 2], np.r_[losses, 3, np.inf]
    trials = MixtureScores([*BEST], shares, {"loss": losses}, [])
    found = mixture_search.search_mixtures(trials, MixtureTargets({"loss": 1}, False), {})
    assert (found.proposed, found.mixtures, found.shares) == (False, 16, found.best_tried)
    assert [*found.shares.values()] == pytest.approx(best, abs=0.001)
    assert found.next_mixtures
    assert all(sum(each.values()) == pytest.approx(1) for each in found.next_mixtures)


def test_the_mixing_law_predicts_what_follows_it():
    shares = np.random.default_rng(0).dirichlet(np.ones(3), 40)
    losses = 2 + 0.7 * np.exp(shares @ [-2, 0.5, 1])
    assert mixing_law(shares[:20], losses[:20])(shares[20:]) == pytest.approx(losses[20:])


def test_wrong_tables_are_refused(tables):
    mixtures, losses = tables
    with pytest.raises(InputError, match="no metric 'los s'"):
        suggest_from_tables(mixtures, losses, SuggestionGoal(metric="los s"))
    header, first, *rest = mixtures.read_text().splitlines()
    mixtures.write_text("\n".join([header, first, rest[0]]))
    with pytest.raises(InputError, match="2 distinct mixture"):
        suggest_from_tables(mixtures, losses, SuggestionGoal(metric="loss"))
    mixtures.write_text("\n".join([header, "0,0.5,0.2,0,0", *rest]))
    with pytest.raises(InputError, match=r"line 2: the shares sum to 0\.7"):
        MixtureTables(mixtures, losses).read(["val/loss"])


def test_a_study_of_drawn_mixtures_and_two_sizes_gives_a_study_that_confirms(tmp_path, monkeypatch):
    monkeypatch.setattr(mixture_search, "RESAMPLES", 5)
    drawn = {"draws": 5, "vary": {"mixture.shares": {"dirichlet": {"code": 4, "text": 4}}}}
    changes = {"sources": TWO_PERCENT, "random": drawn, "vary": {"model.width": [32, 16]}}
    recorded(write_study(tmp_path / "own", **changes))
    found = suggest_from_study("small", SuggestionGoal(metric="bpb/code", tokens="8k"))
    assert (found.mixtures, found.shares["code"] > 0.5) == (5, True)
    (decision,) = found.decisions
    assert (decision.small, decision.large, decision.pairs) == (
        "model.width=16",
        "model.width=32",
        10,
    )
    (tmp_path / "confirm.yaml").write_text(found.study)
    first, *_, last = mixlab.plan(tmp_path / "confirm.yaml").runs
    assert (first.arm.name, last.arm.baseline) == ("present", "present")
    assert first.tokens == {"code": 4096, "text": 4096}
    assert (last.name, last.arm.settings.model.width) == ("suggested seed=3", 32)
    assert last.tokens["code"] == pytest.approx(found.shares["code"] * 8192, abs=64)
    capped = suggest_from_study(
        "small", SuggestionGoal(metric="bpb/code", tokens="60k", max_epochs=1)
    )
    (tmp_path / "confirm.yaml").write_text(capped.study)
    epochs = mixlab.plan(tmp_path / "confirm.yaml").epochs["suggested"]["code"]
    assert 0.98 < epochs.number <= 1


def test_a_budget_beyond_a_ladder_gets_the_whole_sources(tmp_path, monkeypatch):
    monkeypatch.setattr(mixture_search, "RESAMPLES", 5)
    drawn = {"draws": 5, "vary": {"mixture.shares": {"dirichlet": {"code": 4, "text": 4}}}}
    ladder = {"sizes": ["25k"], "tokens_per_parameter": 0.125, "target_tokens": "30k"}
    recorded(write_study(tmp_path, random=drawn, ladder=ladder, model={"context": 64}))
    goal = SuggestionGoal(metric="bpb/code", tokens="40k", max_epochs=1)
    (tmp_path / "confirm.yaml").write_text(suggest_from_study("small", goal).study)
    plan = mixlab.plan(tmp_path / "confirm.yaml")
    assert not any(node.step.kind == "subset" for node in plan.nodes)
    assert 0.5 < plan.epochs["suggested"]["code"].number <= 1.05

    with transaction() as session:  # Earlier records did not list the ladder's subsets.
        for run in session.scalars(select(RunRow)):
            rung = {key: value for key, value in run.design["ladder"].items() if key != "subsets"}
            run.design = run.design | {"ladder": rung}
    assert suggest_from_study("small", goal).study == (tmp_path / "confirm.yaml").read_text()


@pytest.mark.long
@pytest.mark.skipif(not REGMIX.exists(), reason="needs RegMix's runs")
def test_regmixs_test_runs_are_ranked():
    metric = "metric/the_pile_pile_cc_val_loss"
    found = as_json(
        *("suggest", "--metric", metric, "--predict", REGMIX / "test_mixture_1m.csv"),
        *("--mixtures", REGMIX / "train_mixture_1m.csv"),
        *("--losses", REGMIX / "train_pile_loss_1m.csv"),
    )
    rank = spearmanr(found["predictions"], pd.read_csv(REGMIX / "test_pile_loss_1m.csv")[metric])
    print(rank.statistic, found["cross_validation"], found["shares"])
    assert rank.statistic >= 0.985
