"""The collectives, over flat bytes. Each returns the name of the algorithm that it chose.

Words: a *host* is a set of ranks that share memory; a *part* is the share of a buffer that belongs to one
rank; a *block* is as much of a large buffer as is handled at a time, to stay in the cache.

Every collective begins with the `opening`, whose pattern depends on the group alone, so ranks that made
different calls still meet and notice. A small payload travels in the opening itself. The choice of
algorithm and the order of additions depend only on the call and the `context`'s shape, never on timing.
"""
