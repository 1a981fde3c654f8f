"""A worker's part in mode "local", where groups train apart and merge now and then."""
