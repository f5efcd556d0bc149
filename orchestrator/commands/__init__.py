"""The implementations of the commands, and their output. `cli.py` parses the arguments."""
