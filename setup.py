"""Refuses to build from a checkout without symlinks, whose wheel would silently lack parts."""

from pathlib import Path

from setuptools import setup

for name in ("flows", "_alembic", "_infra"):
    link = Path(__file__).parent / "platform" / "mixlab" / name
    if not link.is_dir():
        raise SystemExit(
            f"platform/mixlab/{name} must be a symlink to a folder. "
            "Clone again with `git clone -c core.symlinks=true`."
        )

setup()
