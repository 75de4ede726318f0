"""Everything that needs torch. An app that only trains and predicts never imports it."""
