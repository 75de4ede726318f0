"""The arithmetic that guards a version: checks of updates and results, and bounds."""
