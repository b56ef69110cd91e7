"""Build the Prefect and MLflow ASGI applications for uvicorn, and put a password on MLflow's."""

import gc
import os
import secrets
from pathlib import Path

from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mixlab.cluster.child import GC_THRESHOLD
from mixlab.credentials import UI_PASSWORD, basic_authorization
from mixlab.environment import home
from mixlab.redaction import redact_logs

# By default MLflow shows a new visitor its tracing pages, which list no runs.
_FIRST_VISIT = """<head><script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";
</script>"""


def prefect() -> ASGIApp:
    gc.set_threshold(GC_THRESHOLD)
    from prefect.server.api.server import create_app

    from mixlab.services.prefect_sqlite import serialize_transactions

    redact_logs()
    serialize_transactions()
    return create_app()


def mlflow() -> ASGIApp:
    gc.set_threshold(GC_THRESHOLD)
    from mlflow.server import constants, handlers

    from mixlab.services.mlflow_artifacts import with_stored_files
    from mixlab.services.mlflow_registry import with_claims
    from mixlab.tracking.mlflow_client import local_mlflow, open_local_client

    redact_logs()
    database, artifacts = os.environ["MLFLOW_TRACKING_URI"], home() / "mlflow" / "artifacts"
    os.environ |= {
        constants.BACKEND_STORE_URI_ENV_VAR: database,
        constants.REGISTRY_STORE_URI_ENV_VAR: database,
        constants.ARTIFACT_ROOT_ENV_VAR: "mlflow-artifacts:/",
        constants.ARTIFACTS_DESTINATION_ENV_VAR: str(artifacts),
        constants.SERVE_ARTIFACTS_ENV_VAR: "true",
    }
    if database == local_mlflow():
        open_local_client()  # This upgrades a database that an older MLflow made.
    handlers.initialize_backend_stores(database, database, "mlflow-artifacts:/")
    from mlflow.server.fastapi_app import app

    index = Path(constants.__file__).parent / "js" / "build" / "index.html"
    page = index.read_text("utf-8").replace("<head>", _FIRST_VISIT, 1)
    front_page = HTMLResponse(page, headers={"X-Frame-Options": "SAMEORIGIN"})
    return _gated(with_claims(with_stored_files(app)), front_page, os.environ[UI_PASSWORD.variable])


def _gated(app: ASGIApp, front_page: ASGIApp, password: str) -> ASGIApp:
    expected = basic_authorization(password).encode()
    ask = PlainTextResponse("", 401, {"WWW-Authenticate": 'Basic realm="mixlab"'})

    def answerer(scope: Scope) -> ASGIApp:
        if scope["type"] == "lifespan" or scope["path"] == "/health":
            return app
        given = Headers(scope=scope).get("authorization", "").encode()
        if not secrets.compare_digest(given, expected):
            return ask
        if scope["path"] == "/":
            return front_page
        # MLflow's assistant runs commands for any loopback client, and behind a proxy every client
        # is on loopback.
        return PlainTextResponse("", 403) if "/mlflow/assistant" in scope["path"] else app

    async def gate(scope: Scope, receive: Receive, send: Send) -> None:
        await answerer(scope)(scope, receive, send)

    return gate
