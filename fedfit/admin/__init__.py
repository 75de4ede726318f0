"""The admin's side of the REST API."""
