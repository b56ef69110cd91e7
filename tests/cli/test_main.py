import json

import pytest

from tests.commands import as_json, command
from tests.examples import write_study


def test_init_writes_a_study_that_plans_at_each_scale_and_overwrites_nothing(tmp_path):
    command("init", cwd=tmp_path)
    assert "2 arms, 6 runs" in command("plan", "study.yaml", cwd=tmp_path)[0]
    larger = as_json("plan", "study.yaml", "--scale", "larger", cwd=tmp_path)
    assert sum(larger["runs"][0]["tokens"].values()) >= 8e6
    (tmp_path / "study.yaml").write_text("mine")
    assert "File exists" in command("init", cwd=tmp_path, status=2)[1]
    assert (tmp_path / "study.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["run", "wrong.yaml"],
            "wrong.yaml, line 2: mixtures: unknown key. Did you mean 'mixture'?",
        ),
        (["plan", "absent.yaml"], "absent.yaml: No such file"),
        (["results", "absent"], "No study called 'absent'"),
        (["lineage", "%%%%"], "is not a run's id"),
    ],
)
def test_wrong_input_exits_with_2_and_one_sentence(tmp_path, arguments, message):
    (tmp_path / "wrong.yaml").write_text("sources: {a: b}\nmixtures: {}")
    output, errors = command(*arguments, "--json", cwd=tmp_path, status=2, fresh=True)
    assert message in json.loads(output)["error"]
    assert errors.count("\n") == 1


def test_a_name_outside_the_terminals_encoding_is_escaped(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "caf\\xe9: 1 arm" in command("plan", write_study(tmp_path, name="café"), fresh=True)[0]
