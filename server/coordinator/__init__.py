"""The coordinator: who takes part, and when to commit, evaluate, save and stop."""
