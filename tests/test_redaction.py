import os
import subprocess
import sys

import pytest

from mixlab.redaction import pop_secret, redact


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        ("at postgresql://me:p%40ss@db:5432/x.", "at postgresql://me:***@db:5432/x."),
        (
            "http://me:a@b@host/x and http://host:80/a@b",
            "http://me:***@host/x and http://host:80/a@b",
        ),
        ("host=db password=hunter2 port=1", "host=db password=*** port=1"),
        ("the key wJalrXUtnFEMI is wrong", "the key *** is wrong"),
        ("bad login long@secret", "bad login ***"),
    ],
)
def test_secrets_are_hidden_in_addresses_and_on_their_own(text, safe, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wJalrXUtnFEMI")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://me:long%40secret@mlflow")
    assert redact(text) == safe


@pytest.mark.parametrize(
    ("variable", "value", "file"),
    [
        ("RAY_AUTH_TOKEN_PATH", "token", "token"),
        ("HF_TOKEN_PATH", "token", "token"),
        ("HF_HOME", "hub", "hub/token"),
        ("MIXLAB_HOME", "home", "home/api-token"),
        ("MIXLAB_HOME", "home", "home/ui-password"),
        ("HOME", "", ".ray/auth_token"),
        ("HOME", "", ".cache/huggingface/token"),
    ],
)
def test_a_token_in_a_file_is_hidden(variable, value, file, tmp_path, monkeypatch):
    for name in ("HF_HOME", "HF_TOKEN_PATH", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path / value))
    assert redact("Bearer 0123456789") == "Bearer 0123456789"
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("0123456789\n")
    assert redact("Bearer 0123456789") == "Bearer ***"


@pytest.mark.parametrize("variable", ["RAY_AUTH_TOKEN", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
def test_a_token_is_hidden_though_its_secret_ends_in_a_newline(variable, monkeypatch):
    monkeypatch.setenv(variable, "0123456789\n")
    assert redact("Bearer 0123456789.") == "Bearer ***."


def test_a_password_is_hidden_apart_from_its_user_and_after_it_has_left_the_environment():
    os.environ |= {"PREFECT_API_AUTH_STRING": "me:first-secret", "MIXLAB_API_TOKEN": "other-secret"}
    pop_secret("MIXLAB_API_TOKEN")
    assert "MIXLAB_API_TOKEN" not in os.environ
    assert redact("first-secret, other-secret") == "***, ***"


def test_the_rest_of_a_password_that_a_library_took_for_a_host_is_hidden(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://me:pa@rest@db/mlflow")
    assert redact("failed to resolve host 'rest@db'") == "failed to resolve host '***@db'"


def test_a_librarys_log_and_traceback_are_redacted_too():
    script = """
import logging
from mixlab.redaction import redact_logs
redact_logs()
try:
    raise OSError("cannot reach http://me:" + "hunter" + "2@host")
except OSError as error:
    logging.getLogger("some.library").exception("Failed: %s", error)
"""
    logged = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert logged.count("http://me:***@host") == 2
    assert "hunter2" not in logged
