"""Errors, validation and other small things that every package needs."""
