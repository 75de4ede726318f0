"""Run the shipped device and coordinator code as a fleet, on a virtual clock."""
