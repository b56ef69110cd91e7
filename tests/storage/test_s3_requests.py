"""Time limits, credentials and policies. What SeaweedFS cannot do is asked of a stand-in."""

import socket
import time
from urllib.parse import parse_qs, urlsplit

import pytest

import mixlab
from mixlab import MixlabError
from mixlab.data.sources.locations import find_files
from mixlab.errors import UnavailableError
from mixlab.storage import artifact_storage, s3_requests
from tests.examples import write_study
from tests.rehearsal.counting_s3 import BUCKET, counting_s3

FILES = {"team/a.txt": b"one", "team/t.bin": b"ids", "team/t.idx": b"index", "team-b/c.txt": b"no"}


@pytest.fixture
def s3(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with counting_s3() as server:
        for key, data in FILES.items():
            server.put(key, data)
        yield server


@pytest.fixture
def without_keys(s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def read(key):
    found = []
    for file in find_files(f"s3://{BUCKET}/{key}", None):
        with file.path.open() as opened:
            found.append(opened.read())
    return found


def only_if(allows, code="AccessDenied", status=403):
    return lambda request: None if allows(request) else (status, code)


def signed_by(key):
    return lambda request: f"={key}/" in request.headers.get("Authorization", "")


@pytest.mark.long
def test_plan_names_a_stopped_server(team, stack, tmp_path):
    sources = {name: f"s3://mixlab/{name}" for name in ("text", "code")}
    (server := stack.process("weed")).suspend()
    try:
        with pytest.raises(UnavailableError, match=r"S3 does not answer .*timed out"):
            mixlab.plan(write_study(tmp_path, sources=sources))
    finally:
        server.resume()
    assert artifact_storage(patient=True).read("anything") is None


def test_a_silent_server_is_given_up_once_and_a_slow_one_is_waited_for(s3, monkeypatch):
    monkeypatch.setitem(s3_requests.FIRST_SECONDS, "read", 0.02)
    monkeypatch.setattr(s3_requests, "_STILL_SILENT_SECONDS", 600)
    s3.delay, asked = 5, []
    s3.policy = asked.append
    for key in FILES:
        with pytest.raises(UnavailableError, match=f"S3 does not answer for .*{key}"):
            artifact_storage().read(key)
    assert len(asked) <= 3
    s3.delay = 0.1
    assert artifact_storage(patient=True).read("team/a.txt") == "one"


def test_a_transfer_that_makes_progress_outlasts_the_limit(s3, monkeypatch):
    monkeypatch.setitem(s3_requests.FIRST_SECONDS, "read", 0.2)
    monkeypatch.setattr(s3_requests, "_LAST_SECONDS", 0.2)

    def trickle(request):
        request.send_response(200)
        request.send_header("Content-Length", "50")
        request.end_headers()
        for _ in range(50):
            request.wfile.write(b"x")
            time.sleep(0.01)

    monkeypatch.setattr(s3.RequestHandlerClass, "do_GET", trickle)
    assert artifact_storage(patient=True).read("slow") == "x" * 50


@pytest.mark.parametrize("keys", ["none", "another account's"])
def test_a_public_bucket_is_read(s3, keys, request):
    if keys == "none":
        request.getfixturevalue("without_keys")
    s3.policy = only_if(lambda each: "Authorization" not in each.headers, "InvalidAccessKeyId")
    assert read("team/*.txt") == read("team/a.txt") == [b"one"]
    with pytest.raises(MixlabError, match="Set AWS_ACCESS_KEY_ID"):
        artifact_storage().write("never unsigned", "")


def test_a_requester_pays_bucket_is_read_and_says_so_once(s3, capsys):
    assert read("team/a.txt") == [b"one"]
    assert not capsys.readouterr().err
    s3.policy = only_if(lambda each: "x-amz-request-payer" in each.headers.get("Authorization", ""))
    assert read("team/*.txt") == read("team/a.txt") == [b"one"]
    assert capsys.readouterr().err.count("AWS bills you") == 1


def test_keys_that_appear_or_are_renewed_are_used(s3, without_keys, tmp_path):
    s3.policy = only_if(lambda _: False)
    with pytest.raises(MixlabError, match="There are no credentials"):
        read("team/a.txt")
    for key in ("first", "renewed"):
        keys = f"[default]\naws_access_key_id = {key}\naws_secret_access_key = x\n"
        (tmp_path / "credentials").write_text(keys)
        s3.policy = only_if(signed_by(key), "ExpiredToken", 400)
        assert read("team/a.txt") == [b"one"]
        artifact_storage().write("kept", key)
    s3.policy = only_if(signed_by("later"), "ExpiredToken", 400)
    with pytest.raises(MixlabError, match=r"ExpiredToken.*Renew them"):
        read("team/a.txt")


def test_a_credential_process_is_asked_again_when_its_keys_expire(s3, without_keys, tmp_path):
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/keys\n")
    for key in ("first", "renewed"):
        keys = f'{{"Version": 1, "AccessKeyId": "{key}", "SecretAccessKey": "x"}}'
        (tmp_path / "keys").write_text(keys)
        s3.policy = only_if(signed_by(key), "ExpiredToken", 400)
        assert read("team/a.txt") == [b"one"]


def test_a_source_needs_only_the_rights_for_what_it_names(s3):
    def within_team(request):
        return parse_qs(urlsplit(request.path).query).get("prefix", [""])[0].startswith("team/")

    s3.policy = only_if(lambda each: each.key in FILES)
    assert read("team/a.txt") == [b"one"]
    for name in ("team/t", "team/t.bin", "team/t.idx"):
        (file,) = find_files(f"s3://{BUCKET}/{name}", None)
        assert (file.path.key, file.idx.key) == ("team/t.bin", "team/t.idx")
    with pytest.raises(MixlabError, match="allow s3:ListBucket") as refusal:
        read("team")
    assert "AWS_ACCESS_KEY_ID" not in str(refusal.value)
    s3.policy = only_if(lambda each: each.key in FILES or within_team(each))
    assert read("team") == read("team/") == read("team/*") == [b"one", b"ids", b"index"]


def test_throttling_is_sat_out_and_then_named(s3, monkeypatch):
    answers = iter([(503, "SlowDown")] * 3)
    s3.policy = lambda _: next(answers, None)
    assert read("team/*.txt") == [b"one"]
    monkeypatch.setenv("MIXLAB_PATIENCE_SECONDS", "0.01")
    s3.policy = lambda _: (503, "SlowDown")
    with pytest.raises(UnavailableError, match=r"throttling .*SlowDown.*Try again later"):
        read("team/*.txt")


def test_a_store_on_this_machine_is_not_asked_through_a_proxy(s3, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert read("team/a.txt") == [b"one"]


def test_an_archived_object_must_be_restored(s3):
    s3.policy = only_if(lambda each: each.command == "HEAD", "InvalidObjectState")
    with pytest.raises(MixlabError, match=r"a\.txt is archived.*Restore it") as refusal:
        read("team/a.txt")
    assert not isinstance(refusal.value, UnavailableError)
