"""From updates to the next version: check, bound, sum, server step."""
