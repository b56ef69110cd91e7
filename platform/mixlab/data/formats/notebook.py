"""Jupyter notebooks: the source of their cells, without outputs or embedded pictures."""

import json
import re

from mixlab.data.reading.records import has_surrogate

_START = re.compile(r'\s*\{\s*"cells"\s*:\s*\[\s*\{\s*"(cell_type|attachments)"')
_DATA_URL = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]{64,}")


def is_notebook(ending: str, preview: str) -> bool:
    return ending == ".ipynb" or bool(_START.match(preview))


def notebook_text(saved: str) -> str | None:
    """None if it is no notebook. Version 3 keeps its cells in worksheets, and code in `input`."""
    try:
        notebook = json.loads(saved, strict=False)
        cells = [
            cell for sheet in notebook.get("worksheets", [notebook]) for cell in sheet["cells"]
        ]
        sources = ["".join(cell.get("source") or cell.get("input") or "") for cell in cells]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    text = "\n\n".join(source.rstrip("\n") for source in sources if source.strip())
    return None if has_surrogate(text) else _DATA_URL.sub("", text)
