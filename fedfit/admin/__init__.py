"""The admin's side of the REST API."""

DEFAULT_PORT = 8470
