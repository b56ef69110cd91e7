"""The kinds of step that a study runs. Each takes settings and inputs, and makes an artifact."""
