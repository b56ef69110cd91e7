"""The routes that list a run's model, curves and per-item scores, and send their files."""

from typing import Annotated, Any

from fastapi import Path, Query, Response

from mixlab.api import run_files
from mixlab.api.routing import LINE, api_router
from mixlab.api.run_files import CurveFiles, ItemFiles, RunModel
from mixlab.remote.messages import ModelFiles
from mixlab.services.file_stream import BINARY, FileStream

router = api_router(410)

RunId = Annotated[str, Path(description="A run's id, or the start of it.")]
ModelId = Annotated[str, Path(pattern=LINE, max_length=100, description="RUN, or RUN@STEP.")]
PhaseName = Annotated[str | None, Query(description="The run's phase. The default is its last.")]

_BYTES = {"content": {BINARY: {"schema": {"type": "string", "format": "binary"}}}}
_DOWNLOAD: dict[str, Any] = {
    "response_class": Response,
    "responses": {
        200: _BYTES | {"description": "The file. Its ETag is its SHA-256."},
        206: _BYTES | {"description": "The bytes that `Range` asks for."},
        416: {"description": "The range starts beyond the file's end."},
    },
    "openapi_extra": {
        "parameters": [
            {"name": name, "in": "header", "description": text, "schema": {"type": "string"}}
            for name, text in (
                ("Range", "One range, such as `bytes=1000-`."),
                ("If-Range", "An ETag. If the file has another, all of it is sent."),
            )
        ]
    },
}


@router.get("/runs/{id}/model")
def model(id: ModelId, phase: PhaseName = None) -> ModelFiles:
    """Lists the files of a run's model. `mixlab.load_model` reads a folder that holds them all."""
    return RunModel(id, phase).listing()


@router.head("/runs/{id}/model/{name:path}", include_in_schema=False)
@router.get("/runs/{id}/model/{name:path}", **_DOWNLOAD)
def model_file(id: ModelId, name: str, phase: PhaseName = None) -> FileStream:
    """Sends one of the model's files."""
    return FileStream(RunModel(id, phase).file(name))


@router.get("/runs/{id}/curves")
def curves(id: RunId) -> CurveFiles:
    """Lists the training curve of each phase that has ended."""
    return run_files.list_curves(id)


@router.get("/runs/{id}/items")
def items(id: RunId) -> ItemFiles:
    """Lists the per-item scores of each evaluation that has ended."""
    return run_files.list_items(id)


@router.head("/artifacts/{id}/{name:path}", include_in_schema=False)
@router.get("/artifacts/{id}/{name:path}", **_DOWNLOAD)
def result_file(id: Annotated[str, Path(pattern=LINE)], name: str) -> FileStream:
    """Sends a curve, or one evaluation's per-item scores. Their listings give its address."""
    return FileStream(run_files.result_file(id, name))
