"""The terminal, HTML and notebook parts that both tasks use. See docs/guides/reports.md."""
