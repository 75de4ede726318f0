"""Everything that needs torch. Only the worker imports this package."""
