"""Calls a tuned kernel on a caller's tensors, with the standard library alone. Exported files embed this text."""
