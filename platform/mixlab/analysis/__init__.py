"""Statistics on scores: effects, intervals, verdicts and findings."""
