"""The format of a command buffer: the 64-bit words that the native driver interprets.

Word 0 is the address of the thread pool, word 1 the position of the next command, and word 2 that of the command at
which the driver last returned, or 0 at the end. Each command is an opcode, its length, and its arguments:

- a kernel's address: the most threads that may share it, the addresses of its accesses, and those of any prefetch
  kernel and of its accesses. One that keeps subnormals is the first argument of the driver's `with_subnormals`
- MOVE: pairs of a position in the buffer and a distance, which is added to the address there
- REPEAT: the iterations left, their number for next time, and the position to go back to
- BRANCH: the address of a boolean, and the position to go to if it is true
- PYTHON: return to the caller. The arguments are the addresses that it needs

Each shard of a parallel region is a command buffer of its own, which lies within the command that runs them.
"""

END, MOVE, REPEAT, BRANCH, PYTHON = range(5)
POOL, NEXT, STOP, START = range(4)

# The thread pool is a header and then a mailbox for each worker, all on cache lines of their own. Their words are:
LINE_WORDS = 16
BUSY, THREADS, ACQUIRE, RELEASE, YIELD = range(5)
STATE, KERNEL, ARGUMENTS, PARTS, LOCK, HEADER, PART = range(7)
