"""What the step from simt to machine code shares among vendors."""
