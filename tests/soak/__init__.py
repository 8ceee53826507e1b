"""Random jobs that save in random ways, under random faults. `make soak` runs them; see docs/tested.md."""
