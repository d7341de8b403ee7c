"""The worker: one process that runs searches on one device."""
