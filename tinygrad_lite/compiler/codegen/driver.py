"""The native interpreter of command buffers, and the loop of the worker threads, in LLVM IR.

A fork-join offers one part of a kernel to each worker, runs its own, and then takes back every offer that no worker has
started. So it never waits for a worker that is asleep, slow to start or not running at all.
"""

from tinygrad_lite.compiler.codegen import opcodes
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.tuning import TUNING

_IDLE, _OFFERED, _TAKEN, _ASLEEP = range(4)

# Rounding is to nearest. `@mode` flushes subnormal results to zero and `@gradual` keeps them (see `subnormals`).
# `swap_mode` sets a mode and returns the one from before.
_X86 = """
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
declare void @llvm.x86.sse2.pause()
@mode = constant i64 u0x9F80
@gradual = constant i64 u0x1F80
define internal i64 @swap_mode(i64 %new) nounwind {
  %word = alloca i64
  store i64 0, ptr %word
  call void @llvm.x86.sse.stmxcsr(ptr %word)
  %old = load i64, ptr %word
  store i64 %new, ptr %word
  call void @llvm.x86.sse.ldmxcsr(ptr %word)
  ret i64 %old
}
define internal void @pause() nounwind { call void @llvm.x86.sse2.pause() ret void }"""
_ARM = """
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
declare void @llvm.aarch64.isb(i32)
@mode = constant i64 u0x1000000
@gradual = constant i64 0
define internal i64 @swap_mode(i64 %new) nounwind {
  %old = call i64 @llvm.aarch64.get.fpcr()
  call void @llvm.aarch64.set.fpcr(i64 %new)
  ret i64 %old
}
define internal void @pause() nounwind { call void @llvm.aarch64.isb(i32 15) ret void }"""
_OTHER = """
@mode = constant i64 0
@gradual = constant i64 0
define internal i64 @swap_mode(i64 %new) nounwind { ret i64 0 }
define internal void @pause() nounwind { ret void }"""


def driver_source(target: Target) -> str:
    """`run(commands)`, which returns 0 or the position of a command that needs Python, and `worker(mailbox)`."""
    system = _X86 if target.is_x86 else _ARM if target.is_arm else _OTHER
    return "\n".join([system, _RUN, _RUN_EACH, _WITH_SUBNORMALS, _FORK_JOIN, _WORKER, _WAIT])


def _word(name: str, base: str, place: int | str, kind: str = "i64") -> str:
    """Defines `%name.at`, the address of a word, and `%name`, its contents."""
    return f"{_address(name, base, place)}\n  %{name} = load {kind}, ptr %{name}.at"


def _address(name: str, base: str, place: int | str) -> str:
    return f"%{name}.at = getelementptr i64, ptr %{base}, i64 {place}"


_RUN = f"""
define i64 @run(ptr %commands) nounwind {{
entry:
  %ours = load i64, ptr @mode
  %theirs = call i64 @swap_mode(i64 %ours)
  {_word("pool", "commands", opcodes.POOL, "ptr")}
  {_word("start", "commands", opcodes.NEXT)}
  br label %step
step:
  %position = phi i64 [%start, %entry], [%next, %alone], [%next, %shared], [%next, %branch], [%next, %move],
    [%destination, %taken], [%following, %repeat]
  {_word("code", "commands", "%position")}
  {_word("length", "code.at", 1)}
  {_word("first", "code.at", 2)}
  {_address("rest", "code.at", 3)}
  %next = add i64 %position, %length
  %is.kernel = icmp ugt i64 %code, {opcodes.PYTHON}
  br i1 %is.kernel, label %kernel, label %special
kernel:
  %function = inttoptr i64 %code to ptr
  %is.small = icmp eq i64 %first, 1
  br i1 %is.small, label %alone, label %shared
alone:
  call void %function(ptr %rest.at, i64 0, i64 1)
  br label %step
shared:
  call void @fork_join(ptr %pool, ptr %function, ptr %rest.at, i64 %first)
  br label %step
special:
  switch i64 %code, label %exit [i64 {opcodes.BRANCH}, label %branch  i64 {opcodes.MOVE}, label %move
    i64 {opcodes.REPEAT}, label %repeat]
branch:
  %flag.at = inttoptr i64 %first to ptr
  %flag = load i8, ptr %flag.at
  %is.true = icmp ne i8 %flag, 0
  br i1 %is.true, label %taken, label %step
taken:
  {_word("destination", "rest.at", 0)}
  br label %step
move:
  %pair = phi i64 [2, %special], [%next.pair, %advance]
  %all.moved = icmp eq i64 %pair, %length
  br i1 %all.moved, label %step, label %advance
advance:
  {_word("moved", "code.at", "%pair")}
  {_word("distance", "moved.at", 1)}
  {_word("address", "commands", "%moved")}
  %further = add i64 %address, %distance
  store i64 %further, ptr %address.at
  %next.pair = add i64 %pair, 2
  br label %move
repeat:
  {_word("count", "rest.at", 0)}
  {_word("target", "rest.at", 1)}
  %fewer = sub i64 %first, 1
  %finished = icmp eq i64 %fewer, 0
  %left = select i1 %finished, i64 %count, i64 %fewer
  store i64 %left, ptr %first.at
  %following = select i1 %finished, i64 %next, i64 %target
  br label %step
exit:
  call i64 @swap_mode(i64 %theirs)
  %is.end = icmp eq i64 %code, {opcodes.END}
  %stop = select i1 %is.end, i64 0, i64 %position
  %resume = select i1 %is.end, i64 {opcodes.START}, i64 %next
  store i64 %resume, ptr %start.at
  {_address("stop", "commands", opcodes.STOP)}
  store i64 %stop, ptr %stop.at
  ret i64 %stop
}}"""

# A kernel whose arguments are a count and as many command buffers. Each runs on one thread, as the workers are busy.
_RUN_EACH = f"""
define void @run_each(ptr %arguments, i64 %part, i64 %parts) nounwind {{
entry:
  {_word("count", "arguments", 0)}
  br label %each
each:
  %number = phi i64 [%part, %entry], [%next, %each]
  %place = add i64 %number, 1
  {_word("commands", "arguments", "%place", "ptr")}
  call i64 @run(ptr %commands)
  %next = add i64 %number, %parts
  %has.more = icmp ult i64 %next, %count
  br i1 %has.more, label %each, label %done
done:
  ret void
}}"""

# A kernel whose arguments are the address and the arguments of another, which it runs with gradual underflow.
_WITH_SUBNORMALS = f"""
define void @with_subnormals(ptr %arguments, i64 %part, i64 %parts) nounwind {{
  {_word("kernel", "arguments", 0, "ptr")}
  {_address("rest", "arguments", 1)}
  %gradual = load i64, ptr @gradual
  %before = call i64 @swap_mode(i64 %gradual)
  call void %kernel(ptr %rest.at, i64 %part, i64 %parts)
  call i64 @swap_mode(i64 %before)
  ret void
}}"""

# Runs a kernel on at most `%most` threads, or on this one alone if another fork-join has the workers.
_FORK_JOIN = f"""
define internal void @fork_join(ptr %pool, ptr %kernel, ptr %arguments, i64 %most) nounwind {{
entry:
  {_word("threads", "pool", opcodes.THREADS)}
  {_address("busy", "pool", opcodes.BUSY)}
  %is.plenty = icmp ult i64 %most, %threads
  %parts = select i1 %is.plenty, i64 %most, i64 %threads
  %is.several = icmp ugt i64 %parts, 1
  %busy = load atomic i64, ptr %busy.at monotonic, align 8
  %is.free = icmp eq i64 %busy, 0
  %has.workers = and i1 %is.several, %is.free
  br i1 %has.workers, label %claim, label %alone
claim:
  %was.busy = atomicrmw xchg ptr %busy.at, i64 1 acquire
  %is.ours = icmp eq i64 %was.busy, 0
  br i1 %is.ours, label %offer, label %alone
alone:
  call void %kernel(ptr %arguments, i64 0, i64 1)
  ret void
offer:
  %worker = phi i64 [1, %claim], [%next.worker, %offered]
  %box = getelementptr [{opcodes.LINE_WORDS} x i64], ptr %pool, i64 %worker
  {_address("kernel", "box", opcodes.KERNEL)}
  {_address("arguments", "box", opcodes.ARGUMENTS)}
  {_address("parts", "box", opcodes.PARTS)}
  store ptr %kernel, ptr %kernel.at
  store ptr %arguments, ptr %arguments.at
  store i64 %parts, ptr %parts.at
  %was = atomicrmw xchg ptr %box, i64 {_OFFERED} acq_rel
  %was.asleep = icmp eq i64 %was, {_ASLEEP}
  br i1 %was.asleep, label %wake, label %offered
wake:
  {_word("release", "pool", opcodes.RELEASE, "ptr")}
  {_word("lock", "box", opcodes.LOCK, "ptr")}
  call void %release(ptr %lock)
  br label %offered
offered:
  %next.worker = add i64 %worker, 1
  %all.offered = icmp eq i64 %next.worker, %parts
  br i1 %all.offered, label %own, label %offer
own:
  call void %kernel(ptr %arguments, i64 0, i64 %parts)
  br label %collect
collect:
  %part = phi i64 [1, %own], [%next.part, %collected]
  %state = getelementptr [{opcodes.LINE_WORDS} x i64], ptr %pool, i64 %part
  %seen = call i64 @wait(ptr %pool, ptr %state, i64 {_TAKEN}, i64 -1)
  %stands = icmp eq i64 %seen, {_OFFERED}
  br i1 %stands, label %withdraw, label %collected
withdraw:
  %exchange = cmpxchg ptr %state, i64 {_OFFERED}, i64 {_IDLE} acq_rel acquire
  %withdrawn = extractvalue {{i64, i1}} %exchange, 1
  br i1 %withdrawn, label %instead, label %late
instead:
  call void %kernel(ptr %arguments, i64 %part, i64 %parts)
  br label %collected
late:
  call i64 @wait(ptr %pool, ptr %state, i64 {_TAKEN}, i64 -1)
  br label %collected
collected:
  %next.part = add i64 %part, 1
  %all.collected = icmp eq i64 %next.part, %parts
  br i1 %all.collected, label %done, label %collect
done:
  store atomic i64 0, ptr %busy.at release, align 8
  ret void
}}"""

# Spins until it is offered work, and sleeps on its lock if none comes.
_WORKER = f"""
define void @worker(ptr %box) nounwind {{
entry:
  %ours = load i64, ptr @mode
  call i64 @swap_mode(i64 %ours)
  {_word("pool", "box", opcodes.HEADER, "ptr")}
  {_word("part", "box", opcodes.PART)}
  {_word("lock", "box", opcodes.LOCK, "ptr")}
  {_word("acquire", "pool", opcodes.ACQUIRE, "ptr")}
  br label %idle
idle:
  %seen = call i64 @wait(ptr %pool, ptr %box, i64 {_IDLE}, i64 {TUNING.spins_to_sleep})
  %is.offered = icmp eq i64 %seen, {_OFFERED}
  %wanted = select i1 %is.offered, i64 {_TAKEN}, i64 {_ASLEEP}
  %exchange = cmpxchg ptr %box, i64 %seen, i64 %wanted acq_rel acquire
  %changed = extractvalue {{i64, i1}} %exchange, 1
  br i1 %changed, label %act, label %idle
act:
  br i1 %is.offered, label %work, label %sleep
work:
  {_word("kernel", "box", opcodes.KERNEL, "ptr")}
  {_word("arguments", "box", opcodes.ARGUMENTS, "ptr")}
  {_word("parts", "box", opcodes.PARTS)}
  call void %kernel(ptr %arguments, i64 %part, i64 %parts)
  store atomic i64 {_IDLE}, ptr %box release, align 8
  br label %idle
sleep:
  call i32 %acquire(ptr %lock, i32 1)
  br label %idle
}}"""

# Returns a word's value as soon as it is not `%while`, or after `%limit` spins.
_WAIT = f"""
define internal i64 @wait(ptr %pool, ptr %word, i64 %while, i64 %limit) nounwind {{
entry:
  br label %look
look:
  %spins = phi i64 [0, %entry], [%more, %spin], [%more, %let.others]
  %value = load atomic i64, ptr %word acquire, align 8
  %has.changed = icmp ne i64 %value, %while
  %is.late = icmp eq i64 %spins, %limit
  %stop = or i1 %has.changed, %is.late
  br i1 %stop, label %done, label %spin
spin:
  call void @pause()
  %more = add i64 %spins, 1
  %beat = urem i64 %more, {TUNING.spins_to_yield}
  %is.due = icmp eq i64 %beat, 0
  br i1 %is.due, label %let.others, label %look
let.others:
  {_word("yield", "pool", opcodes.YIELD, "ptr")}
  call i32 %yield()
  br label %look
done:
  ret i64 %value
}}"""
