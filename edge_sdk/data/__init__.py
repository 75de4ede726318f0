"""A device's images: found, decoded once, and served in batches."""
