"""What docs/distributed.md says."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[3] / "docs/distributed.md").read_text()


def bytes_sent(step, **sizes):
    return eval(re.search(rf"(?m)^\| {step} \| `(.*?)` \|", PAGE)[1], sizes)
