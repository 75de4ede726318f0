"""The child process in which all heavy work runs, so that the app never imports torch."""
