"""What the API's routes share: their prefix, their token and the form of their errors."""

from typing import Any

from fastapi import APIRouter, Depends
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field

LINE = r"^[^\x00-\x1f\x7f]*$"


class ErrorBody(BaseModel):
    detail: str
    field: str | None = Field(description="The setting or parameter at fault, as a dotted path.")


def problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": ErrorBody} for status in statuses}


def api_router(*statuses: int) -> APIRouter:
    """Return a router whose routes may also fail with these statuses."""
    # The token is checked before routing. Naming it here puts it in the OpenAPI document.
    return APIRouter(
        prefix="/v1",
        dependencies=[Depends(HTTPBearer(auto_error=False))],
        responses=problems(401, 404, 422, 503, *statuses),
    )
