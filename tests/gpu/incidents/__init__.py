"""The incidents that rankup exists for, each played without rankup and with it. See `make incidents`."""
