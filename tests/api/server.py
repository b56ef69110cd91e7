"""The real `mixlab serve` or its API alone, and a client for it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx

from tests.commands import wait_until

TOKEN = "a-token-for-tests"
_API_ALONE = f"""
import socket, sys, uvicorn
from mixlab.api.app import create_app

config = uvicorn.Config(create_app("{TOKEN}"), log_level="warning")
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
"""


class ApiProcess:
    """The routes in a process of their own, which has its own home and no runner."""

    def __init__(self, settings):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _API_ALONE, str(listener.fileno())],
                env=os.environ | settings,
                pass_fds=[listener.fileno()],
            )
        self.named = {"MIXLAB_API_URL": self.url, "MIXLAB_API_TOKEN": TOKEN}
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=120)

    def stop(self):
        self.http.close()
        self.process.kill()
        self.process.wait()


class Server:
    def __init__(self, folder, settings):
        self.folder, self.data = folder, folder / "data"
        self.data.mkdir(exist_ok=True)
        own = {"MIXLAB_HOME": str(folder / "home"), "MIXLAB_DATA_ROOTS": str(self.data)}
        self.settings = settings | own
        self.start()

    def start(self):
        serve = [sys.executable, "-P", "-m", "mixlab", "serve", "--json", "--port=0"]
        with (self.folder / "serve.log").open("a") as log:
            self.process = subprocess.Popen(
                [*serve, "--prefect-port=0", "--mlflow-port=0"],
                env=os.environ | self.settings,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        printed = ""
        while not printed.endswith("}\n"):
            printed += (line := self.process.stdout.readline())
            assert line, (self.folder / "serve.log").read_text()
        self.addresses = json.loads(printed)
        file = self.addresses["token_file"]
        token = Path(file).read_text() if file else self.settings["MIXLAB_API_TOKEN"]
        file = self.addresses["password_file"]
        self.password = Path(file).read_text() if file else self.settings["MIXLAB_UI_PASSWORD"]
        self.http = httpx.Client(
            base_url=self.addresses["api"],
            headers={"Authorization": f"Bearer {token}"},
            trust_env=False,
            timeout=120,
        )

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(90) == 0

    def submit(self, path):
        answer = self.http.post("/v1/studies", content=path.read_bytes())
        assert answer.status_code == 202, answer.text
        return answer.json()["id"]

    def results(self, study_id):
        return self.http.get(f"/v1/studies/{study_id}").json()

    def ended(self, study_id):
        def if_ended():
            time.sleep(0.5)
            found = self.results(study_id)
            return found.get("status", "queued") not in ("queued", "running") and found

        return wait_until(if_ended, self.process)
