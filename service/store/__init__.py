"""The tuning database. Each module holds the queries of one subject."""
