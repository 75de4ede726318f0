"""Tables and queries. A function that is given a connection never commits.

Queries that every device's request runs are built once: building one costs more than running it.
"""
