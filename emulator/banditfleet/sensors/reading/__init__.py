"""Reads measurements from files, as loggers, databases and spreadsheets save them.

`judge` and traces share three stages:

1. `sheet` gives the cells of the table in a file, whose header `layout` finds.
2. `columns` chooses the columns of the time, the machine, the arm and the values.
3. `rows` makes tidy rows of those columns. `cells` and `clocks` read the numbers and times for it.

From the rows, `scenario.trace` makes rewards, and `log` makes the log that `judge` takes. For that,
`files` and `messages` make sheets of other formats, `joining` joins several sheets, `units` brings
the readings to one unit, and `choice` picks the sensors, with what `quantities` knows of names.

`steps` puts a log on a grid of equal time steps.
"""
