"""Verified modules as bytecode in base 64, which JSON can hold and which is quicker to write and read than text."""

import base64
import io

from trilith.dialect.definition import trusting
from trilith.dialect.mlir import ir


def pack(module: ir.Operation) -> str:
    stream = io.BytesIO()
    module.write_bytecode(stream)
    return base64.b64encode(stream.getvalue()).decode()


def unpack(packed: str) -> ir.Operation:
    with trusting():
        return ir.Module.parse(base64.b64decode(packed)).operation
