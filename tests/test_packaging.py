import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
BUILD = [sys.executable, "-m", "build", "--no-isolation"]


def copy_of_checkout(folder):
    left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    return shutil.copytree(ROOT, folder / "checkout", symlinks=True, ignore=left_out)


def test_a_wheel_built_from_the_sdist_has_every_file(tmp_path):
    checkout = copy_of_checkout(tmp_path)
    package = shutil.copytree(checkout / "platform" / "mixlab", tmp_path / "expected" / "mixlab")
    subprocess.run(BUILD, cwd=checkout, check=True, capture_output=True)
    (wheel,) = (checkout / "dist").glob("*.whl")
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    files = (path for path in package.rglob("*") if path.is_file())
    assert shipped == {path.relative_to(package.parent).as_posix() for path in files}
    assert {"mixlab/flows/study.py", "mixlab/_alembic/env.py"} <= shipped


def test_a_checkout_without_symlinks_does_not_build(tmp_path):
    link = copy_of_checkout(tmp_path) / "platform" / "mixlab" / "flows"
    link.unlink()
    link.write_text("../../flows")
    build = subprocess.run(BUILD, cwd=tmp_path / "checkout", capture_output=True, text=True)
    assert build.returncode != 0
    assert "core.symlinks=true" in build.stdout + build.stderr
