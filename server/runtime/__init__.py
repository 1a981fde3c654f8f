"""One process at run time. Only this part of the server has a clock or knows workers."""
