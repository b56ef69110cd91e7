"""Runs the commands that KubeRay gives the containers of kuberay.yaml, here on loopback."""

import json
import os
import ssl
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import yaml
from werkzeug.serving import make_ssl_devcert

from mixlab.cluster.guard import guarded_process, scratch_folder

INFRA = Path(__file__).parents[2] / "infra"
# A guard stops its command once the command has read to the end of its input.
UNTIL_EOF = '"$@" >&2 & read -r; exit 0'
# The setting that keeps Ray on loopback also makes `ray start` refuse to add a second node.
ALLOW_WORKERS = """
import runpy, types
from ray.scripts import scripts

constants = vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
scripts.ray_constants = types.SimpleNamespace(**constants)
"""


def ray_cluster():
    return next(yaml.safe_load_all((INFRA / "kuberay.yaml").read_text()))


def environment_of(container, secrets):
    """The container's variables. `secrets` maps a secret's name to its keys and values."""
    found = {}
    for entry in container["env"]:
        source = entry.get("valueFrom", {}).get("secretKeyRef")
        found[entry["name"]] = secrets[source["name"]][source["key"]] if source else entry["value"]
    return found


@contextmanager
def ray_command(words, environment, scratch, log):
    ray = [sys.executable, "-c", f"{ALLOW_WORKERS}scripts.main()", *words]
    command = ["bash", "-c", UNTIL_EOF, "bash", *ray]
    path = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    with (
        log.open("wb") as file,
        guarded_process(
            command, environment=environment | {"PATH": path}, scratch=scratch, log=file
        ),
    ):
        yield


@contextmanager
def ray_container(group, options, environment, log):
    """Starts a group's Ray container as the operator would, but for `options`."""
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    by_operator = {"num-cpus": limits["cpu"], "block": True}
    if labels := group.get("labels"):
        by_operator["labels"] = ",".join(f"{name}={value}" for name, value in labels.items())
    flags = [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in (by_operator | group["rayStartParams"] | options).items()
    ]
    scratch = scratch_folder()
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")  # as in the image's home
    name = group.get("groupName", "headgroup")
    own = {"HOME": str(scratch), "MIXLAB_HOME": str(scratch / "mixlab")}
    own |= {"RAY_CLOUD_INSTANCE_ID": f"pod-{name}", "RAY_NODE_TYPE_NAME": name}
    own |= {"RAY_USAGE_STATS_KUBERAY_IN_USE": "1"}
    with ray_command(["start", f"--temp-dir={scratch}", *flags], environment | own, scratch, log):
        yield scratch


@contextmanager
def kubernetes_api(folder, running):
    """Serves the RayCluster, with a pod for each group in `running`, and starts no others.

    Yields the variables that lead Ray's autoscaler here, and the groups that it patches.
    """
    cluster, pods = ray_cluster(), []
    cluster["metadata"] |= {"namespace": "default", "resourceVersion": "1"}
    groups = cluster["spec"]["workerGroupSpecs"]
    for group in groups:
        group["replicas"] = running.count(group["groupName"])
    for name in running:
        kind = "head" if name == "headgroup" else "worker"
        labels = {"ray.io/node-type": kind, "ray.io/group": name}
        status = {"containerStatuses": [{"state": {"running": {}}}]}
        pods.append({"metadata": {"name": f"pod-{name}", "labels": labels}, "status": status})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            listed = {"metadata": {"resourceVersion": "1"}, "items": pods}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(listed if "/pods" in self.path else cluster).encode())

        def do_PATCH(self):
            for change in json.loads(self.rfile.read(int(self.headers["Content-Length"]))):
                *_, index, field = change["path"].split("/")
                groups[int(index)][field] = change["value"]
            self.do_GET()

        def log_message(self, *_):
            pass

    certificate, key = make_ssl_devcert(str(folder / "kubernetes"), host="localhost")
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {
            "KUBERNETES_SERVICE_HOST": "localhost",
            "KUBERNETES_SERVICE_PORT_HTTPS": str(server.server_port),
            "RAY_KUBERAY_CA_CERT_PATH": certificate,
            "RAY_KUBERAY_CLIENT_CERT_PATH": certificate,
            "RAY_KUBERAY_CLIENT_KEY_PATH": key,
        }
        try:
            yield variables, groups
        finally:
            server.shutdown()
