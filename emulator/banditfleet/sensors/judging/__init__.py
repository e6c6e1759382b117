"""Which sensors in a log are bad, and since when. See docs/judging.md."""
