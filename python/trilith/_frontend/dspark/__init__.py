"""DSpark's operators, and the functions and modules that `trilith.dspark` publishes."""
