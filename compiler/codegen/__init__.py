"""Source text from the kernel IR."""
