"""A round: leases, downloads, uploads and closing. Each operation owns its transactions."""
