"""The NVIDIA back end. Nothing is imported here, so that `ptxas` can be used without MLIR or LLVM."""
