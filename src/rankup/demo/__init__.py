"""The job that `rankup demo` runs."""
