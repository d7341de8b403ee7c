"""Text to IR to scheduled IR to kernel IR to source. Pure: no devices, database or network."""
