"""`singa-py sweep`: trains variations of a job side by side, and compares them."""
