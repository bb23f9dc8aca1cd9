"""The reference of dialects and passes, against their definitions."""

import re
import runpy
from pathlib import Path

from trilith._cli.pass_names import describe_passes

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/reference.md").read_text(encoding="utf-8")


def test_the_page_is_current():
    rendered = runpy.run_path(str(ROOT / "scripts/reference.py"))["render"]()
    assert rendered.splitlines() == PAGE.splitlines(), "run `python scripts/reference.py`"


def test_the_page_has_what_the_tests_of_ir_use():
    used = "".join(path.read_text() for path in (ROOT / "test/lit").rglob("*.mlir") if "invalid" not in path.name)
    ops = set(re.findall(r'"((?:nsa|kda|dspark|tile|simt|plan)\.\w+)"\(', used))
    passes = set(re.findall(r"(?m)^  --([\w-]+)", describe_passes()))
    assert ops and passes and [name for name in sorted(ops | passes) if f"`{name}`" not in PAGE] == []
