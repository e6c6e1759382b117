"""A fleet's scenario: its keys, and the plan that they resolve to."""
