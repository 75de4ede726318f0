"""The `fedfit` command: the one place that sees both the devices and the coordinator."""
