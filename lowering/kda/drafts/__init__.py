"""Verifying drafts: kernels that only read a pool, and store the state after each token."""
