"""Mixtures for several targets, on losses that follow a known law."""

import numpy as np
import pandas as pd
import pytest
import yaml

from mixlab.analysis.mixtures import fits, search
from mixlab.analysis.mixtures.fits import MixtureScores
from mixlab.analysis.mixtures.regressors import mixing_law, ridge
from mixlab.analysis.mixtures.targets import MetricLimit, MixtureTargets
from mixlab.errors import InputError
from tests.commands import as_json, command

SOURCES = ["web", "code", "books"]
PRESENT = ["--present", "web=0.3", "--present", "Code=0.5", "--present", "books=rest"]


def loss(share):
    return 2 + np.exp(-4 * share)


def noisy_losses(seed, noise, count=40):
    shares = (draw := np.random.default_rng(seed)).dirichlet(np.ones(3), count)
    losses = loss(shares) + draw.normal(0, noise, shares.shape)
    return shares, {f"{name}_loss": own for name, own in zip(SOURCES, losses.T, strict=True)}


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """Each source's loss falls with its own share. Only the regressors that are quick compete."""
    monkeypatch.setattr(search, "RESAMPLES", 3)
    quick = {each.__name__: (each, each) for each in (ridge, mixing_law)}
    monkeypatch.setattr(fits, "regressors", lambda *_: quick)
    shares, losses = noisy_losses(0, 0.003)
    pd.DataFrame(shares, columns=SOURCES).to_csv(tmp_path / "m.csv")
    pd.DataFrame(losses | {"code_acc": 3 - losses["code_loss"]}).to_csv(tmp_path / "l.csv")
    return ["suggest", "--mixtures", tmp_path / "m.csv", "--losses", tmp_path / "l.csv"]


@pytest.mark.parametrize(("code", "sign"), [("code_loss", "+"), ("code_acc", "-")])
def test_weights_move_the_optimum_as_the_law_says(tables, code, sign):
    found = as_json(*tables, "--metric", "web=3", "--metric", code, "--predict", tables[2])
    assert found["metric"] == f"0.75 web_loss {sign} 0.25 {code}"
    web = 0.5 + np.log(3) / 8  # The two weighted slopes are equal there.
    assert found["shares"] == pytest.approx({"web": web, "code": 1 - web, "books": 0}, abs=0.02)
    parts = (each["weight"] * np.array(each["predictions"]) for each in found["targets"])
    assert found["predictions"] == pytest.approx(sum(parts))
    assert (found["regressor"], found["present"]) == ("weighted", None)


@pytest.mark.parametrize(
    ("limit", "most"),
    [
        (["--at-most", "code_loss=2.2"], 2.2),
        (["--at-least", "code_acc=0.8"], 2.2),
        (["--at-most", "code_loss=present"], loss(0.5)),
        (["--at-most", "code_loss=present + 2%"], 1.02 * loss(0.5)),
        (["--at-least", "code_acc=present-0.1"], loss(0.5) + 0.1),
    ],
)
def test_a_proposal_stops_just_inside_a_limit(tables, limit, most):
    found = as_json(*tables, "--metric", "web", *limit, *PRESENT)
    assert found["proposed"]
    assert most - 0.015 < loss(found["shares"]["code"]) <= most
    assert found["shares"]["books"] < 0.02
    assert found["present_score"] == pytest.approx(loss(0.3), abs=0.005)
    assert any("is at its limit" in note for note in found["notes"])


def test_the_present_mixture_is_the_baseline_even_beyond_max_epochs(tables, tmp_path):
    options = ["--tokens", "1B", "--available", "books=10M", "--write", tmp_path / "c.yaml"]
    text, _ = command(*tables, "--metric", "web", "--at-most", "code_loss=2.12", *PRESENT, *options)
    assert "at most 2.1200" in text
    assert "misses the limit on code_loss" in text
    assert "would repeat books 20 times" in text
    present, *_, last = yaml.safe_load((tmp_path / "c.yaml").read_text())["arms"]
    assert (present["name"], last["name"]) == ("present", "suggested")
    assert present["set"]["mixture.shares"] == {"web": 0.3, "code": 0.5, "books": 0.2}
    assert present["set"]["mixture.max_epochs"] >= 20


def test_limits_that_nothing_meets_give_the_nearest_mixture_and_no_file(tables, tmp_path):
    limits = ["--at-most", "code_loss=2.05", "--at-most", "books=2.05"]
    _, error = command(*tables, "--metric", "web", *limits, "--write", tmp_path / "c", status=2)
    assert "no mixture that was tried meets the limits, and none is predicted to" in error
    assert "code_loss of 2.1" in error
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--metric", "web_loss=2"], "names web_loss twice"),
        (["--metric", "books=0"], "with a weight above 0"),
        (["--metric", "books=1,5"], "with a weight above 0"),
        (["--metric", "code_acc", "--maximize"], "a lower web_loss is better"),
        (["--at-most", "books=low"], "Write a number"),
        (["--at-most", "books=present"], "Give it with --present"),
        (["--at-most", "books=2.2", "--at-least", "books=2.4"], "cannot be at least 2.4"),
        (["--present", "web=0.5"], "the shares sum to 0.5"),
        (["--present", "wob=1"], "Did you mean 'web'"),
    ],
)
def test_wrong_targets_are_refused(tables, options, message):
    assert message in command(*tables, "--metric", "web", *options, status=2)[1]


@pytest.mark.long
def test_proposals_from_noisy_losses_mostly_keep_their_limit(monkeypatch):
    monkeypatch.setattr(search, "RESAMPLES", 1)
    targets = MixtureTargets({"web_loss": 1}, False, [MetricLimit("code_loss", True, 2.2)])
    kept = []
    for seed in range(40):
        shares, losses = noisy_losses(seed, 0.03, 24)
        trials = MixtureScores(SOURCES, shares, {m: losses[m] for m in targets.metrics}, [])
        try:
            found = search.search_mixtures(trials, targets, {})
        except InputError:
            continue
        kept += [loss(found.shares["code"]) <= 2.2] * found.proposed
    print(sum(kept), len(kept))
    assert len(kept) >= 20
    assert np.mean(kept) >= 0.9
