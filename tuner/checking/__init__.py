"""Decides on the device whether a kernel is right, and how fast it is."""
