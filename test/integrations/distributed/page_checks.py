"""The example of docs/distributed.md. Every rank runs it."""

import re

from test.integrations.distributed.documented import PAGE
from test.integrations.distributed.sharding import TOKENS, whole
from trilith._torch.accuracy import relative_error
from trilith.kda import chunk_kda


def check_the_example():
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names := {})
    assert names["o"].placements == names["q"].grad.placements == (TOKENS,)
    inputs = whole([names[name] for name in ("q", "k", "v", "g", "beta")])
    assert relative_error(whole(names["o"]), chunk_kda(*inputs, **names["options"])[0]) <= 1e-5
