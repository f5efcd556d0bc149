"""Checks that users run: the plug-in contract, and agreement of a GPU with the CPU."""
