collect_ignore = ["scenarios"]  # they run in the frameworks' own environment
