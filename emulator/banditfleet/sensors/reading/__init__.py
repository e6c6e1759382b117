"""Reading measurements from files, as loggers, databases and spreadsheets save them."""
