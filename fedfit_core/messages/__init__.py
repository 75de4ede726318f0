"""The JSON that devices, admins and the coordinator exchange."""
