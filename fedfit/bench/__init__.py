"""`fedfit bench`: wall-clock figures of the device that it runs on."""
