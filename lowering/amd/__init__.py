"""The AMD back end. Nothing is imported here, so that assembly can be read without MLIR or LLVM."""
