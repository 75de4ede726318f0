"""What devices and the coordinator share: models as data, slicing, formats and errors."""
