"""Rules that span a search space, search strategies, devices, checking and timing."""
