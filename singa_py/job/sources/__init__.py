"""From a job's [data] table to examples."""
