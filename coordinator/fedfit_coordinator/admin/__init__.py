"""What an admin can do. A change and its audit entry are one transaction."""
