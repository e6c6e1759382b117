"""The terminal, HTML and notebook parts that both tasks use. See docs/reports.md."""
