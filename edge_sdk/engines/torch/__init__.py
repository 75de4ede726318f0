"""The torch engine. An app that only trains and predicts never imports it."""
