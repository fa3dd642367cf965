"""Control flow that compiled code keeps: `scan`, `while_loop` and `cond`.

Eagerly they are Python's `for`, `while` and `if`. In a trace each becomes a region, whose body is traced once.
"""
