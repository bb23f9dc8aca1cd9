"""lit's configuration. RUN lines may use trilith-opt, trilith, filecheck, not and %python."""

import importlib.util
import os
import shlex
import sys

import lit.formats

config = globals()["config"]
lit_config = globals()["lit_config"]

config.name = "trilith"
config.test_format = lit_config.params.get("format") or lit.formats.ShTest()  # See __main__.py.
config.suffixes = [".mlir"]
config.excludes = ["Inputs"]
config.test_source_root = os.path.dirname(__file__)
scratch = lit_config.params.get("scratch") or os.path.join(config.test_source_root, "..", "..", "build", "lit")
config.test_exec_root = os.path.abspath(scratch)

for name in ("PYTHONPATH", "HOME"):
    if name in os.environ:
        config.environment[name] = os.environ[name]
config.environment["TRILITH_CACHE_DIR"] = os.path.join(config.test_exec_root, "cache")

# The commands run under lit's own interpreter, so they need not be on PATH.
for command, module in (
    ("trilith-opt", "trilith._cli.opt"),
    ("trilith", "trilith._cli.main"),
    ("filecheck", "filecheck"),
):
    config.substitutions.append((rf"(?<![^\s|]){command}(?=\s|$)", f"{shlex.quote(sys.executable)} -m {module}"))
config.substitutions.append(("--pretty", "--pretty --width=0"))  # so that a CHECK line stands for one op
config.substitutions.append(("%python", shlex.quote(sys.executable)))

if importlib.util.find_spec("iree") and importlib.util.find_spec("iree.compiler"):
    config.available_features.add("iree")
