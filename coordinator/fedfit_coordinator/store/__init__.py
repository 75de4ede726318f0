"""Tables and queries. A query takes the caller's connection and never commits."""
