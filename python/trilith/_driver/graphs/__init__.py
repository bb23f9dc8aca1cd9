"""Graphs in which ordinary PyTorch ops surround the composite ones.

a callable --exporting--> an ExportedProgram --importing--> torch-mlir's IR --raising--> the composite stage
--partition--> parts: composite ones go to trilith's pipeline, and the others become `calls` of PyTorch or go to IREE
"""
