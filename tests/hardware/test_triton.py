import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("interpret", marks=pytest.mark.slow),
        pytest.param("compile", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_the_gpu_kernels(mode, tmp_path):
    """They give the CPU kernels' answers, and they compile for sm_90."""
    variables = {"TRITON_INTERPRET": str(int(mode == "interpret")), "TRITON_HOME": str(tmp_path)}
    script = Path(__file__).with_name("gpu_kernels.py")
    done = subprocess.run(
        [sys.executable, script, mode], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
