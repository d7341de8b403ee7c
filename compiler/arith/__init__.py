"""Reasoning about indices: proofs, regions and independence."""
