"""What a node and node 0 must agree on about a save that holds up a stop."""

# A stop takes this many seconds longer at most, while a save gets on.
SAVE_LIMIT = 600.0
