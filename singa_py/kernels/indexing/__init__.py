"""Reading and writing rows or entries by their ids."""
