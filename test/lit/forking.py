"""A test format for lit that forks `trilith-opt` and `filecheck` from its own process, in which both are loaded.

Starting Python and MLIR would take far longer than most RUN lines do. The lines mean what they do in lit's own shell,
but may use only pipes, redirections and `not`.
"""

import os
import sys
import traceback
from pathlib import Path
from tempfile import TemporaryFile

import filecheck.main
from lit import Test, TestRunner
from lit.formats import ShTest
from lit.ShUtil import ShParser

from trilith._cli import opt

_LOADED = {"trilith._cli.opt": opt.main, "filecheck": filecheck.main.main}
_REDIRECTIONS = {("<",): (0, "rb"), (">",): (1, "wb"), (">>",): (1, "ab")}


class ForkingTest(ShTest):
    def execute(self, test, lit_config):
        script = TestRunner.parseIntegratedTestScript(test)
        if isinstance(script, Test.Result):
            return script
        folder, base = TestRunner.getTempPaths(test)
        Path(folder).mkdir(parents=True, exist_ok=True)
        substitutions = TestRunner.getDefaultSubstitutions(test, folder, base)
        for line in TestRunner.applySubstitutions(script, substitutions, test.config.available_features):
            command = line.partition(") ")[2]  # which follows %dbg(RUN: at line N)
            if failure := failure_of(command, test.config.environment):
                return Test.Result(Test.FAIL, f"$ {command}\n{failure}")
        return Test.Result(Test.PASS)


def failure_of(line, environment):
    """What the first command of the line to fail has said; None if all succeed."""
    piped = b""
    for command in ShParser(line).parse().commands:
        negated = command.args[0] == "not"
        with TemporaryFile() as given, TemporaryFile() as output, TemporaryFile() as errors:
            given.write(piped)
            given.seek(0)
            status = _run(command.args[negated:], command.redirects, (given, output, errors), environment)
            output.seek(0)
            errors.seek(0)
            piped = output.read()
            if status < 0 or (status == 0) == negated:
                return f"{(piped + errors.read()).decode(errors='replace')}exit status {status}"
    return None


def _run(words, redirections, streams, environment):
    sys.stdout.flush()
    sys.stderr.flush()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        _redirect(streams, redirections)
        if words[:2] != [sys.executable, "-m"] or words[2] not in _LOADED:
            os.execvpe(words[0], words, environment)
        sys.argv = words[2:]
        try:
            status = _LOADED[words[2]]()
        except SystemExit as end:
            status = end.code
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status or 0)
    except BaseException:  # A crash, which `not` does not accept.
        os.write(2, traceback.format_exc().encode())
        os.kill(os.getpid(), 9)


def _redirect(streams, redirections):
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
    for operator, target in redirections:
        if operator == (">&", 2):
            os.dup2(int(target), 2)
        else:
            number, mode = _REDIRECTIONS[operator]
            with open(target, mode) as file:
                os.dup2(file.fileno(), number)
    sys.stdin, sys.stdout, sys.stderr = open(0), open(1, "w"), open(2, "w")  # noqa: SIM115
