"""What is timed: the ops, their inputs, and the list of rows."""
