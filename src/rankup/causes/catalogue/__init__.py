"""One module for each cause, named after its id. Each defines `CAUSE`."""
