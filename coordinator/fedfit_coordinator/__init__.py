"""The coordinator: enrols devices, runs rounds and keeps everything it knows in SQL."""
