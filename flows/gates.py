"""The Prefect and MLflow applications as uvicorn loads them, each behind what it lacks."""

import base64
import os
import secrets

from starlette.datastructures import Headers
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mixlab.environment import home
from mixlab.flows.servers import ui_password
from mixlab.redaction import redact_logs


def prefect() -> ASGIApp:
    """Without a password, it refuses a web page that has pointed its own name at loopback."""
    from prefect.server.api.server import create_app

    redact_logs()
    if os.environ.get("PREFECT_SERVER_API_AUTH_STRING"):
        return create_app()
    return TrustedHostMiddleware(create_app(), ["127.0.0.1", "localhost"])


def mlflow() -> ASGIApp:
    from mlflow.server import constants, handlers

    redact_logs()
    database, artifacts = os.environ["MLFLOW_TRACKING_URI"], home() / "mlflow" / "artifacts"
    os.environ |= {
        constants.BACKEND_STORE_URI_ENV_VAR: database,
        constants.REGISTRY_STORE_URI_ENV_VAR: database,
        constants.ARTIFACT_ROOT_ENV_VAR: "mlflow-artifacts:/",
        constants.ARTIFACTS_DESTINATION_ENV_VAR: str(artifacts),
        constants.SERVE_ARTIFACTS_ENV_VAR: "true",
    }
    handlers.initialize_backend_stores(database, database, "mlflow-artifacts:/")
    from mlflow.server.fastapi_app import app

    password = ui_password()
    return _behind(password, app) if password else app


def _behind(password: str, app: ASGIApp) -> ASGIApp:
    expected = b"Basic " + base64.b64encode(password.encode())
    refusal = PlainTextResponse("", 401, {"WWW-Authenticate": 'Basic realm="mixlab"'})

    async def gate(scope: Scope, receive: Receive, send: Send) -> None:
        admitted = scope["type"] == "lifespan" or scope["path"] == "/health"
        given = b"" if admitted else Headers(scope=scope).get("authorization", "").encode()
        admitted |= secrets.compare_digest(given, expected)
        await (app if admitted else refusal)(scope, receive, send)

    return gate
