"""Code asks a row of data about an instruction or an element type, and does not test which one it has."""

import re
from fnmatch import fnmatch
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ("dialect", "language", "passes", "lowering", "python/trilith")
TABLES = ("dialect/instructions.py", "dialect/targets.py")
ALLOWED = {
    "is_half": (),
    "wgmma": (*TABLES, "lowering/nvidia/*", "lowering/*/schedules.py", "python/trilith/_emulator/*"),
}


@pytest.mark.parametrize("word", ALLOWED)
def test_a_word_stays_where_it_belongs(word):
    sources = [path.relative_to(ROOT) for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    assert {path.parts[0] for path in sources} == {Path(folder).parts[0] for folder in FOLDERS}
    others = (path for path in sources if not any(fnmatch(path.as_posix(), place) for place in ALLOWED[word]))
    assert not [path for path in others if re.search(word, (ROOT / path).read_text("utf-8"), re.IGNORECASE)]
