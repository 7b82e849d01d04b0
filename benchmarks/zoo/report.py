def print_tables(r):
    pass
