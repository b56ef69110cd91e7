"""The study file, its arms, the plan of steps, and the record of what came of it."""
