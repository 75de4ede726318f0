"""Tables, and queries that never commit.

Queries that every device's request runs are built once: building one costs more than running it.
"""
