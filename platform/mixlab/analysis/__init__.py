"""From scores to findings: effects, and the report."""
