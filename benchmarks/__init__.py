"""Speed against other libraries, measured in one run on the same cores."""
