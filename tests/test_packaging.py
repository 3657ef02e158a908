import shutil
import subprocess
import sys
import zipfile

from conftest import REPOSITORY

from easydub_store import __all__ as public_names


def test_a_wheel_built_with_no_compiler_holds_every_file_and_scores(tmp_path, monkeypatch):
    leftovers = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "*.store", "__pycache__", "build", "*venv*")
    source = shutil.copytree(REPOSITORY, tmp_path / "source", ignore=leftovers)
    monkeypatch.setenv("CC", "false")
    build = f"import setuptools.build_meta as backend; backend.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        needed = [file for suffix in ("py", "html", "npz") for file in source.glob(f"easydub_store/**/*.{suffix}")]
        assert {file.relative_to(source).as_posix() for file in needed} <= set(wheel.namelist())
    bundled = tmp_path / "site/easydub_store/_bundled"
    for packed, pattern in (("layouts", "ingest/*.toml"), ("queries", "queries/*.sql")):
        assert {file.name for file in (bundled / packed).iterdir()} == {file.name for file in source.glob(pattern)}

    # An editable install would otherwise lend its kernel.
    program = "import sys; sys.modules['easydub_store.metrics._kernel'] = None; from easydub_store import *; "
    program += f"from easydub_store.demo import build_demo; {', '.join(public_names)}; print(build_demo('s').klom())"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path / "site", text=True)
    assert "10.4566" in printed
