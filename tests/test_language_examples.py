"""The examples and the tutorial check their own results, element by element."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("name", ["gemm", "flash_attention", "rms_norm", "dequantizing_gemm"])
def test_example(name, device):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](device)


def test_tutorial(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "language.md").read_text(encoding="utf-8"), re.DOTALL)
    assert any("assert_close" in block for block in blocks)
    script = tmp_path / "tutorial.py"
    script.write_text("\n".join(blocks), encoding="utf-8")
    runpy.run_path(str(script))
