"""Make the MLflow server keep the claims of its registered models up to date in the store."""

import logging
import re

from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mixlab.redaction import describe
from mixlab.retry import run_in_daemon
from mixlab.tracking.registry import claim_registered_models

_CHANGE = re.compile("/(model-versions|registered-models)/(create|delete|rename)$")


def _claim() -> None:
    try:
        claim_registered_models()
    except Exception as error:  # The next change, or a `gc` in this home, tries again.
        logging.getLogger(__name__).warning("Cannot claim the models: %s", describe(error))


def with_claims(app: ASGIApp) -> ASGIApp:
    """Update the claims now, and after each change of the registry, before it is answered."""
    # The store may be new since the last start. This waits for the lock that the start holds.
    run_in_daemon(_claim)

    async def claiming(scope: Scope, receive: Receive, send: Send) -> None:
        async def claim_and_send(message: Message) -> None:
            if message.get("status") == 200:
                await run_in_threadpool(_claim)
            await send(message)

        await app(scope, receive, claim_and_send if _CHANGE.search(scope.get("path", "")) else send)

    return claiming
