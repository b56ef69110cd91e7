"""The Hub when it stalls, refuses or is away, and how much is asked of it."""

import random
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download

import mixlab
from mixlab import InputError, MixlabError
from mixlab.data.sources.hub import BLOCK_BYTES
from mixlab.data.sources.locations import content_digest, find_files
from mixlab.data.sources.settings import Source
from mixlab.errors import DiskFullError, UnavailableError
from mixlab.local.inspection import Inspection
from tests.data.corpora import as_lines, as_parquet, saved_tree
from tests.data.corpora import texts_of as texts_on_disk
from tests.examples import published_model, write_study
from tests.infra.hub import COMMIT, STALL, serving
from tests.rehearsal.counting_s3 import BUCKET, counting_s3

DATA = "hf://datasets/lab/corpus"
TREE = {
    f"{folder}/{n}.jsonl": as_lines([f"{folder} {n}"])
    for folder in ("en", "en-GB/deep", "fr")
    for n in range(4)
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving({name: text.encode() for name, text in TREE.items()}) as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield server


@pytest.fixture
def model(hub, tmp_path):
    published_model(folder := tmp_path / "saved")
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return "lab/model"


def texts_of(address):
    return [document.text for document in Inspection(Source(path=address))]


def failing(part, fault, times=10**9):
    left = iter(range(times))
    return lambda request: fault if part in request.path and next(left, None) is not None else None


def go_offline(monkeypatch, home):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("MIXLAB_HOME", str(home))


def test_an_address_gives_what_the_same_tree_gives_on_disk(hub, tmp_path):
    folder = saved_tree(tmp_path / "tree", TREE)
    for path in ("", "en", "en/", "en*", "en/1.jsonl", "*/[12].jsonl", "**/0.*", "en-GB/deep"):
        local, remote = find_files(str(folder / path), folder), find_files(f"{DATA}/{path}", folder)
        assert content_digest(remote) == content_digest(local), path
        assert texts_of(f"{DATA}/{path}") == texts_on_disk(folder / path)
    for path in ("de", "de/*", "en/9.jsonl"):
        with pytest.raises(InputError, match=r"nothing is at|the Hub has no"):
            find_files(f"{DATA}/{path}", folder)


@pytest.mark.parametrize("path", ["en", "en/*.jsonl", "en/0.jsonl"])
def test_only_the_named_folder_is_listed_and_only_once_for_a_commit(hub, path):
    found, asked = find_files(f"{DATA}/{path}", None), list(hub.paths)
    assert all(f"/tree/{COMMIT}/en" in each for each in asked[1:])
    assert find_files(f"{DATA}/{path}", None) == found
    assert hub.paths == [*asked, asked[0]]


@pytest.mark.parametrize("written", ["refs/convert/parquet", "refs/pr/1", "refs%2Fpr%2F1", "a%2Fb"])
def test_a_revision_may_have_slashes(hub, written):
    hub.revisions = {written.replace("%2F", "/"), COMMIT}
    assert texts_of(f"{DATA}@{written}/en/0.jsonl") == ["en 0"]
    with pytest.raises(InputError, match="the Hub has no"):
        find_files(f"{DATA}@refs/pr/2/en", None)


@pytest.mark.parametrize("part", ["/revision/", "/tree/", "/resolve/"])
def test_a_stalled_request_times_out(hub, part, monkeypatch):
    hub.fault = failing(part, STALL)
    monkeypatch.setenv("MIXLAB_PATIENCE_SECONDS", "0.01")
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(constants, name, 0.1)
    with pytest.raises(UnavailableError, match=r"The Hub does not answer .*Timeout"):
        texts_of(f"{DATA}@main/en")


@pytest.mark.parametrize("part", ["/revision/", "/tree/", "/resolve/"])
@pytest.mark.parametrize("status", [429, 503])
def test_a_passing_error_is_sat_out(hub, part, status):
    hub.fault = failing(part, status, times=2)
    assert texts_of(f"{DATA}@main/en/0.jsonl") == ["en 0"]


@pytest.mark.parametrize("part", ["/revision/", "/tree/", "/resolve/"])
@pytest.mark.parametrize(
    ("status", "message"), [(400, "400: Bad Request"), (402, "egress"), (403, "HF_TOKEN")]
)
def test_a_lasting_error_is_no_outage(hub, part, status, message):
    hub.fault = failing(part, status)
    with pytest.raises(MixlabError, match=message) as refusal:
        texts_of(f"{DATA}@main/en/0.jsonl")
    assert not isinstance(refusal.value, UnavailableError)
    assert sum(part in path for path in hub.paths) == 1


def test_a_download_tells_an_outage_from_a_refusal_and_a_full_disk(hub, monkeypatch, tmp_path):
    (file,) = find_files(f"{DATA}/en/0.jsonl", None)
    hub.fault = failing("/resolve/", 400)
    with pytest.raises(MixlabError, match="400: Bad Request"):
        file.path.download()
    outage = failing("/resolve/", 503, times=1)
    hub.fault = lambda request: request.command == "GET" and outage(request)
    assert file.path.download().read_text() == TREE["en/0.jsonl"]

    (file,) = find_files(f"{DATA}/en/1.jsonl", None)
    with Path("/dev/full").open("wb", buffering=0) as full:
        monkeypatch.setattr(
            "huggingface_hub.file_download.http_get", lambda *_, **__: full.write(b"x")
        )
        with pytest.raises(DiskFullError):
            file.path.download()


def test_a_model_that_was_used_once_works_offline(hub, model, monkeypatch, tmp_path):
    def run_id(name):
        study = write_study(tmp_path, model={"from": name, "context": 32}, tokenizer=None)
        return mixlab.plan(study).to_dict()["runs"][0]["id"]

    online, (_, tokenizer) = run_id(model), mixlab.load_model(model)
    go_offline(monkeypatch, tmp_path / "another home")
    asked = len(hub.paths)
    assert run_id(model) == run_id(f"{model}@{COMMIT}") == online is not None
    assert mixlab.load_model(model)[1].encode("a b") == tokenizer.encode("a b")
    with pytest.raises(MixlabError, match="HF_HUB_OFFLINE is set") as refusal:
        mixlab.load_model("lab/another")
    assert not isinstance(refusal.value, UnavailableError)
    assert len(hub.paths) == asked


def test_a_model_is_planned_where_the_cache_cannot_be_written(hub, model, tmp_path):
    (tmp_path / "hub").write_text("not a folder")
    study = write_study(tmp_path, tokenizer={"kind": "pretrained", "name": model})
    assert mixlab.plan(study).to_dict()["runs"][0]["id"]


def test_data_is_read_offline_only_if_none_of_it_can_be_missing(hub, monkeypatch, tmp_path):
    find_files(f"{DATA}/en/0.jsonl", None)[0].path.download()
    snapshot_download(
        "lab/listed", repo_type="dataset", allow_patterns=["en/*", "fr/0*"], endpoint=hub.url
    )
    go_offline(monkeypatch, tmp_path / "another home")
    assert texts_of(f"{DATA}/en/0.jsonl") == ["en 0"]
    assert texts_of("hf://datasets/lab/listed/en") == [f"en {n}" for n in range(4)]
    for address in (f"{DATA}/en", "hf://datasets/lab/listed/fr"):
        with pytest.raises(MixlabError, match="HF_HUB_OFFLINE is set"):
            texts_of(address)


def test_the_cache_serves_while_the_hub_is_down(hub, monkeypatch):
    find_files(f"{DATA}/en/0.jsonl", None)[0].path.download()
    monkeypatch.setenv("MIXLAB_PATIENCE_SECONDS", "0.01")
    hub.fault = failing("", 503)
    assert texts_of(f"{DATA}/en/0.jsonl") == ["en 0"]


def test_parquet_with_two_text_columns_is_fetched_once(hub):
    texts, titles = (
        [random.Random(f"{c}{n}").randbytes(2000).hex() for n in range(2500)] for c in "ab"
    )
    hub.files = {"a.parquet": (data := as_parquet(texts, title=titles))}
    assert texts_of(f"{DATA}/a.parquet") == texts
    assert hub.sent < 1.01 * len(data)
    assert len(hub.paths) <= 4 + len(data) // BLOCK_BYTES
    with counting_s3() as bucket:
        bucket.put("a.parquet", data)
        assert texts_of(f"s3://{BUCKET}/a.parquet") == texts
        assert bucket.fetched() == len(data)
