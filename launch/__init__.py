"""The command line, and the starting, watching and stopping of processes."""
