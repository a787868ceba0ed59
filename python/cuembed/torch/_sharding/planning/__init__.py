"""The planner: a model of a step's cost, and a search for the placements that minimize it."""
