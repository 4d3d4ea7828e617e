"""`--only-gpu-skips`, which keeps a machine that lacks something from passing CI."""

import shutil
import subprocess
import sys
from pathlib import Path


def test_only_a_test_that_needs_a_gpu_may_skip(tmp_path):
    for name in ("conftest.py", "valkey_servers.py"):
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('not_there')")
    (tmp_path / "test_each.py").write_text(
        "import pytest\n"
        "def test_gpu(): pytest.skip('needs a GPU')\n"
        "def test_server(valkey_server): pass\n"
    )

    def run(*flags):
        command = [sys.executable, "-m", "pytest", "-ra", "--continue-on-collection-errors", *flags]
        return subprocess.run(
            command, cwd=tmp_path, env={"PATH": ""}, capture_output=True, text=True
        )

    lenient, strict = run(), run("--only-gpu-skips")
    assert (lenient.returncode, strict.returncode) == (0, 1)
    assert "3 skipped" in lenient.stdout and "needs valkey-server or redis-server" in lenient.stdout
    assert "1 skipped, 2 errors" in strict.stdout
