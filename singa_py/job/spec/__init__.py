"""The job file: its schema, its rules and its identity."""
