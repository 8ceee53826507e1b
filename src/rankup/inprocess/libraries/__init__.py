"""The patches of `patches.PATCHES`, in one file for each library that they change."""
