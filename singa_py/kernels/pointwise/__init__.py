"""Element-wise formulas, copies and sums."""
