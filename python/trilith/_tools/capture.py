"""The programs that a case would run, found without a GPU and without running them."""

import hashlib
import re
from typing import NamedTuple

from trilith._driver.builder import compile_call
from trilith._runtime import Program
from trilith._tools.catalogue import Case
from trilith._torch.checks import check_target
from trilith._torch.operator import Fields, Operator
from trilith._torch.recording import CallRecorder


class Call(NamedTuple):
    operator: Operator
    fields: Fields  # with meta tensors

    def compile(self, target: str) -> Program:
        return compile_call(self.operator, self.fields, target)


def calls_of(case: Case) -> list[Call]:
    """A shape or a dtype that the op or the target refuses raises the op's own error."""
    problem = case.on_meta().problem()
    with CallRecorder() as recorder:
        problem.run()
    for operator, fields in recorder.calls:
        check_target(operator.operands(fields), case.target)
    return [Call(*each) for each in recorder.calls]


def programs_of(case: Case) -> list[Program]:
    return [call.compile(case.target) for call in calls_of(case)]


def build(case: Case) -> str:
    """Fills the disk cache with all that a run of the case needs. Gives a digest of the kernels and their launches."""
    digest = hashlib.sha256()
    for program in programs_of(case):
        digest.update(re.sub(r"(?m) loc\(.*|^#loc.*\n", "", program.ir("simt")).encode())
        if case.device != "cpu":
            _ = program.kernels
    return digest.hexdigest()
