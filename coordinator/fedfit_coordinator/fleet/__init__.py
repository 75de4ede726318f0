"""Who the devices are."""
