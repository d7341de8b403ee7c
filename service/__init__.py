"""The REST API, tuning database, jobs, worker, client, command line and web page."""
