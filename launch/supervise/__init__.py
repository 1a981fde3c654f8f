"""Starting, watching and restarting child processes."""
