"""A fleet's run as people see it: in a terminal, and in the HTML report."""
