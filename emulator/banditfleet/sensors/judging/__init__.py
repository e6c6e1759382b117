"""Which sensors in a log are bad, and since when. See docs/internals/judging.md."""
