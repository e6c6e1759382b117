"""Reads measurements from files, as loggers, databases and spreadsheets save them.

`judge` and traces share three stages:

1. `sheet` finds the table in a file, and gives its cells.
2. `columns` chooses the columns of the time, the machine, the arm and the values.
3. `rows` makes tidy rows of those columns. `cells` reads the numbers and times for it.

From the rows, `log` makes the log that `judge` takes, and `scenario.trace` makes rewards.
`steps` puts a log on a grid of equal time steps.
"""
