import os

import pytest

from mixlab.variables import Variables, variables
from tests.commands import command


def test_blank_variables_take_their_defaults_and_others_lose_their_padding(monkeypatch):
    for field in Variables.model_fields.values():
        monkeypatch.setenv(field.alias, " ")
    assert variables() == Variables()
    folder = os.fsdecode(b"/data/\xff")
    given = {"CACHE_GB": " 0.5\n", "RUN_CODE": "True", "API_TOKEN": "secret\n", "TASKS": folder}
    for name, value in given.items():
        monkeypatch.setenv(f"MIXLAB_{name}", value)
    found = variables()
    assert (found.cache_gb, found.run_code) == (0.5, True)
    assert (found.api_token, found.tasks) == ("secret", folder)


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("MIXLAB_CACHE_GB", "50GB", "a number, such as 50"),
        ("MIXLAB_PATIENCE_SECONDS", "-1", "a number, such as 300"),
        ("MIXLAB_MAX_QUEUE", "inf", "a number, such as 100"),
        ("MLFLOW_HTTP_REQUEST_TIMEOUT", "soon", "a number, such as 30"),
        ("MIXLAB_RUN_CODE", "2", "1 or 0"),
    ],
)
@pytest.mark.parametrize("arguments", [("doctor",), ("results", "any")])
def test_a_wrong_variable_is_named_with_its_remedy(name, value, remedy, arguments):
    _, errors = command(*arguments, services={name: value}, status=2)
    assert errors == f"mixlab: {name} is '{value}'. Set it to {remedy}.\n"
