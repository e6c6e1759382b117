"""The agent: it selects machines, weighs their reports and excludes the faulty ones."""
