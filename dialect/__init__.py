"""What the IR can say: ops, types, their verifiers and the layout algebra."""
