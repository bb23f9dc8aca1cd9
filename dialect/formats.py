"""Telling what kind of IR a file holds, without loading MLIR."""

BYTECODE_MAGIC = b"ML\xefR"
ORDINARY = ("torch", "iree")  # what may run the ops of a graph that are not trilith's


def may_be_graph(source: str | bytes) -> bool:
    """Whether it may hold torch-mlir's ops, which only parsing can tell for certain."""
    return (
        source.startswith(BYTECODE_MAGIC) or b"!torch." in source if isinstance(source, bytes) else "!torch." in source
    )
