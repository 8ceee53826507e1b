"""One adapter for each way of starting ranks. rankup starts none itself: it stands on the real launcher."""
