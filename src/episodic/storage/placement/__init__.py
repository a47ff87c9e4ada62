"""Working out the writes that put a block into a ring. Nothing that readers see is changed here.

`parts` enters the episodes of a block in the index. The other files place its steps, for each of
the three forms that a block has.
"""
