"""The error of the jobs that `init` writes, beside that of other libraries."""
