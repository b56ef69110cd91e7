"""A model of 1 GB leaves the server without filling its memory or holding up other requests."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil
import pytest
import torch

from mixlab.data.tokenizers.raw_bytes import Bytes
from mixlab.exchange.export import export_model
from mixlab.library import local_model
from mixlab.model.decoder import Decoder
from mixlab.storage import cache
from tests.api.server import ApiProcess
from tests.examples import CPU, architecture, recorded


@pytest.mark.long
@pytest.mark.usefixtures("backend")
def test_a_gigabyte_is_fetched_in_little_memory(tmp_path, monkeypatch):
    shape = architecture(vocab_size=257, layers=6, width=2048, heads=16, kv_heads=16)
    model = Decoder.on_meta(shape).to_empty(device=CPU)
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(torch.rand(weight.shape[-1]) / 100)
    export_model(model, Bytes().load(tmp_path), tmp_path / "large")
    del model
    (tmp_path / "quiz.csv").write_text("question,A,B,answer\nthe,x,y,A\n")
    study = {"name": "large", "model": {"from": str(tmp_path / "large")}}
    study["evals"] = [str(tmp_path / "quiz.csv")]
    (run,) = recorded(study).runs
    for folder in [*cache.cache_folder("").parent.glob("*")]:
        cache.drop(folder)  # The server must get every byte from S3.

    server = ApiProcess({})
    try:
        assert server.http.get("/v1/studies").is_success
        memory = psutil.Process(server.process.pid).memory_info
        before, peak, waits = memory().rss, 0, []
        for name, value in (server.named | {"MIXLAB_HOME": str(tmp_path / "client")}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("MIXLAB_DATABASE_URL", raising=False)

        def fetch():
            with local_model(run.id, None) as (folder, _):
                return Path(folder, "model.safetensors").stat().st_size

        with ThreadPoolExecutor() as pool:
            began, fetching = time.monotonic(), pool.submit(fetch)
            while not fetching.done():
                answer = server.http.get("/v1/studies")
                assert answer.json()["studies"][0]["name"] == "large"
                waits.append(answer.elapsed.total_seconds())
                peak = max(peak, memory().rss)
                time.sleep(0.05)
        print(
            f"{fetching.result() / 1e6:,.0f} MB in {time.monotonic() - began:.1f} s raised the "
            f"server's memory by {(peak - before) / 1e6:.0f} MB. It answered {len(waits)} other "
            f"requests, in {median(waits):.3f} s at the median and {max(waits):.3f} s at most."
        )
        assert fetching.result() > 10**9
        assert peak - before < 200 * 10**6
        assert len(waits) > 10
    finally:
        server.stop()
