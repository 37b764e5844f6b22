"""A build may lack the kernel, unless it is of a wheel that is to be published."""

import subprocess
import sys
from pathlib import Path

import pytest
from problems import child_environment


@pytest.mark.parametrize(("variables", "status"), [({}, 0), ({"CIBUILDWHEEL": "1"}, 1)])
def test_without_a_compiler(variables, status, tmp_path):
    environment = child_environment(CC="false")
    environment.pop("CIBUILDWHEEL", None)
    command = ["setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    result = subprocess.run(
        [sys.executable, *command],
        cwd=Path(__file__).parents[3],
        env=environment | variables,
        capture_output=True,
    )
    assert result.returncode == status
    assert not list(tmp_path.rglob("*.so"))
