"""A person's way through both UIs in headless Chromium, on a server that starts all its own."""

import os
from pathlib import Path

import httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from infra.programs import program
from tests.api.server import Server
from tests.commands import alive, listening, wait_until

OFFLINE = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]
NAME = "code and gists"


@pytest.fixture
def server(tmp_path, team):
    started = Server(tmp_path, team)
    below = psutil.Process(started.process.pid).children(recursive=True)
    yield started
    started.stop()
    assert alive(below) == []


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=OFFLINE)
        opened = browser.new_page(viewport={"width": 1400, "height": 900})
        opened.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        yield opened
        browser.close()


def submit(page):
    """The form now and then lets a click pass without sending anything. A person clicks again."""
    sent = []
    page.on("request", lambda r: r.url.endswith("/create_flow_run") and sent.append(r))
    for _ in range(6):
        page.get_by_role("button", name="Submit").click()
        for _ in range(40):
            page.wait_for_timeout(500)
            if sent:
                assert sent[0].response().ok, sent[0].response().text()
                return sent[0].response().json()
    pytest.fail(page.inner_text("body"))


def test_a_sweep_from_the_prefect_form_is_compared_in_mlflow(server, page, tmp_path):
    """`SCREENSHOTS=docs/images` makes it write the pictures for the docs."""
    pictures = Path(os.environ.get("SCREENSHOTS", tmp_path))
    page.goto(server.addresses["prefect"])
    page.get_by_role("link", name="Deployments").click()
    page.get_by_role("link", name="sweep").click()
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_text("Custom run").click()
    expect(page.get_by_text("Code's share of the tokens.")).to_be_visible()
    page.get_by_role("spinbutton").nth(1).fill("0.25")
    for field, value in {"tokens": "8k", "scored_bytes": "4k", "name": NAME}.items():
        page.get_by_role("textbox", name=f"{field} (Optional)").fill(value)
    page.screenshot(path=pictures / "prefect-form.png")
    flow_run = f"/v2/runs/flow-run/{submit(page)['id']}"
    page.goto("about:blank")  # drawing the live graph would take a core from the study

    (listed,) = wait_until(lambda: server.http.get("/v1/studies").json()["studies"])
    results = server.ended(listed["id"])
    assert (results["name"], results["status"], len(results["runs"])) == (NAME, "finished", 8)
    below = psutil.Process(server.process.pid).children(recursive=True)
    addresses = listening([psutil.Process(server.process.pid), *below])
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    for ui, status in (("prefect", 400), ("mlflow", 403)):
        address = f"{server.addresses[ui]}/api/2.0/mlflow/experiments/search"
        rebound = httpx.get(address, headers={"Host": "a.example"}, trust_env=False)
        assert rebound.status_code == status

    page.goto(server.addresses["prefect"] + flow_run)
    expect(page.get_by_text("Completed").first).to_be_visible()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_role("link", name="results").first.click()
    effect = results["effects"][4]
    expect(
        page.get_by_role("cell", name=f"{effect['difference']:+.4f}", exact=True)
    ).to_be_visible()
    report, compare = (
        page.get_by_role("link", name=name).get_attribute("href")
        for name in ("Report", "Compare the arms")
    )

    page.goto(compare)
    expect(page.get_by_role("heading", name="Comparing 4 Runs")).to_be_visible()
    expect(page.get_by_role("tabpanel").first).to_contain_text("model.attention")

    def row(name):
        rows = (text.split() for text in page.locator("tr").all_inner_texts())
        return next(words[1:] for words in rows if words[:1] == [name])

    assert row("mixture.shares.code") == ["0.0", "0.0", "0.25", "0.25"]
    assert row("model.attention") == ["full", "gist", "full", "gist"]
    scores = [run["metrics"]["bpb/code"] for run in results["runs"]]
    means = [(first + second) / 2 for first, second in zip(scores[::2], scores[1::2], strict=True)]
    names, values = (text.split() for text in page.get_by_role("grid").all_inner_texts()[-2:])
    assert (names[0], list(map(float, values[:4]))) == ("bpb/code", pytest.approx(means, abs=1e-3))
    page.screenshot(path=pictures / "mlflow-compare.png")
    page.get_by_role("link", name=NAME).first.click()
    expect(page.get_by_text("code=0.25 attention=full").first).to_be_visible()
    expect(page.get_by_role("link", name="Runs", exact=True)).to_be_visible()

    page.goto(report)
    expect(page.frame_locator("iframe").get_by_role("heading", name=NAME)).to_be_visible()
