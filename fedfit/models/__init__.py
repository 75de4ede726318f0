"""Turn an admin's own model or pre-trained weights into data that a coordinator can take."""
