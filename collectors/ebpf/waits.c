// Sends an event each time a followed thread gets a CPU, and each time its block I/O completes.
// Kernel structs are read by offset: compiler.py defines each struct__field from the kernel's BTF.
// The kernel may skip any of these programs, so each sleep is tracked from its start and ends in exactly one event.

enum { DISK, FUTEX, PIPE, TIMER, OTHER, BLOCK_IO, MISSED };  // WAIT_REASONS, then the other kinds of event.
enum { NOBODY, USER_TASK, KERNEL_TASK };
enum { IN_TIMER = 1, IN_IRQ = 2, IN_SOFTIRQ = 4 };

#define PF_KTHREAD 0x200000
#define TASK_UNINTERRUPTIBLE 2
#define RUNS 4
#define MOST_BIOS 64
#define NO_WAKEUP 1
#define FORCE_WAKEUP 2
#define ALARM 2048  // Events: a tenth of the ring.
#define UPID_SIZE 16

struct who { u32 kind, pid, tid, unused; char name[16]; };
struct event { u64 time, since; u32 tid, reason; struct who waker, holder; };
struct thread { u64 left, woke; u32 reason, asleep; struct who waker; };
struct run { u64 start, end; struct who who; };
struct cpu { u64 switched, running; u32 next, interrupts; struct run runs[RUNS]; };
struct home { u64 pid_ns, level, stack, regs; };
struct io { u64 start, tid; };

BPF_HASH(threads, u32, struct thread, MOST_THREADS);  // By tid in the daemon's pid namespace.
BPF_TABLE("lru_hash", u64, struct io, bios, 16384);  // A stacked device's own bios never reach a request.
BPF_PERCPU_ARRAY(cpus, struct cpu, 1);
BPF_ARRAY(homes, struct home, 1);
BPF_ARRAY(namespaces, u32, 1);  // The inode of the daemon's pid namespace, so that one compilation serves any.
BPF_ARRAY(drops, u64, 1);
BPF_ARRAY(unannounced, u32, 1);
BPF_RINGBUF_OUTPUT(events, RING_PAGES);

static u64 (*current_typed)(void) = (void *)158;  // bpf_get_current_task_btf
static u64 (*registers_of)(u64) = (void *)175;  // bpf_task_pt_regs

static __always_inline u64 read64(u64 address) {
    u64 value = 0;
    bpf_probe_read_kernel(&value, 8, (void *)address);
    return value;
}

static __always_inline u32 read32(u64 address) {
    u32 value = 0;
    bpf_probe_read_kernel(&value, 4, (void *)address);
    return value;
}

static __always_inline struct home *get_home(void) {
    int zero = 0;
    return homes.lookup(&zero);
}

static __always_inline struct cpu *get_cpu(void) {
    int zero = 0;
    return cpus.lookup(&zero);
}

static __always_inline void count_drop(void) {
    int zero = 0;
    u64 *count = drops.lookup(&zero);
    if (count) __sync_fetch_and_add(count, 1);
}

// The first task of the daemon's pid namespace that runs shows how deep that is, and where a stack holds registers.
static __always_inline void find_home(struct home *home, u64 task) {
    u64 pid = read64(task + task_struct__thread_pid), level = read32(pid + pid__level);
    u64 pid_ns = read64(pid + pid__numbers + level * UPID_SIZE + upid__ns);
    int zero = 0;
    u32 *inode = namespaces.lookup(&zero);
    if (!inode || read32(pid_ns + pid_namespace__ns + ns_common__inum) != *inode) return;
    if (read32(task + task_struct__flags) & PF_KTHREAD) return;
    struct home found = {pid_ns, level, read64(task + task_struct__stack), registers_of(current_typed())};
    bpf_probe_read_kernel(home, sizeof(found), &found);
}

// 0 for a task outside the daemon's pid namespace.
static __always_inline u32 tid_of(u64 task) {
    struct home *home = get_home();
    if (!home) return 0;
    u64 pid = read64(task + task_struct__thread_pid), upid = pid + pid__numbers + home->level * UPID_SIZE;
    if (home->level && (read32(pid + pid__level) < home->level || read64(upid + upid__ns) != home->pid_ns)) return 0;
    return read32(upid + upid__nr);
}

static __always_inline struct thread *followed(u32 tid) {
    return tid ? threads.lookup(&tid) : NULL;
}

static __always_inline void identify(struct who *who, u64 task, u64 named) {
    who->kind = NOBODY;
    if (!read32(task + task_struct__pid)) return;  // The CPU is idle.
    who->kind = read32(task + task_struct__flags) & PF_KTHREAD ? KERNEL_TASK : USER_TASK;
    who->pid = tid_of(read64(task + task_struct__group_leader));
    bpf_probe_read_kernel(who->name, sizeof(who->name), (void *)(named + task_struct__comm));
}

static __always_inline u32 reason_for_file(u64 task, u32 fd) {
    u64 table = read64(read64(task + task_struct__files) + files_struct__fdt);
    if (fd >= read32(table + fdtable__max_fds)) return OTHER;
    u64 file = read64(read64(table + fdtable__fd) + 8ULL * fd);
    u32 type = read32(read64(file + file__f_inode) + inode__i_mode) & 0170000;
    if (type == 0100000 || type == 0060000) return DISK;
    return type == 0010000 || type == 0140000 ? PIPE : OTHER;
}

static __always_inline u32 reason_for(u64 task, struct home *home, bool by_timer) {
    if (read32(task + IOWAIT_BIT / 8) >> IOWAIT_BIT % 8 & 1) return DISK;
    u64 regs = read64(task + task_struct__stack) + (home->regs - home->stack);
    u32 call = read32(regs + CALL_NUMBER), reason = OTHER;
    if (IS_FUTEX(call)) return FUTEX;
    if (IS_SYNC(call)) return DISK;
    if (IS_SLEEP(call)) return TIMER;
    if (IS_PATH(call) && read32(task + task_struct____state) & TASK_UNINTERRUPTIBLE) return DISK;
    if (IS_TRANSFER(call)) reason = reason_for_file(task, read32(regs + FIRST_ARGUMENT));
    if (IS_POLL(call) && !by_timer) return PIPE;
    return reason == OTHER && by_timer ? TIMER : reason;
}

// The reader comes seldom, unless it is woken. A race on the count only moves that by a few events.
static __always_inline void send(struct event *event) {
    int zero = 0;
    u32 *count = unannounced.lookup(&zero);
    u64 flags = NO_WAKEUP;
    if (count && ++*count >= ALARM) {
        *count = 0;
        flags = FORCE_WAKEUP;
    }
    if (events.ringbuf_output(event, sizeof(*event), flags)) count_drop();
}

// If either half of the wake-up was skipped, the event is MISSED and spans the sleep.
static __always_inline void end_sleep(struct thread *thread, struct event *event) {
    if (thread->woke && thread->reason != MISSED) {
        event->since = thread->woke;
        event->reason = thread->reason;
        event->waker = thread->waker;
    } else if (thread->left) {  // Else it was just followed, and may not have been asleep.
        event->since = thread->left;
        event->reason = MISSED;
    }
    thread->woke = thread->asleep = 0;
    thread->reason = MISSED;  // Until the next sched_waking, which can come before the thread has left its CPU.
}

// A running thread that is still marked asleep got its CPU in a switch that was skipped.
static __always_inline void catch_up(struct thread *thread, u32 tid, u64 now) {
    if (!thread->asleep) return;
    struct event event = {.time = now, .tid = tid};
    end_sleep(thread, &event);
    if (event.since) send(&event);
}

// This runs in the waker, where sched_wakeup may run on the sleeper's CPU.
RAW_TRACEPOINT_PROBE(sched_waking) {
    u64 task = ctx->args[0], waker = bpf_get_current_task();
    struct thread *thread = followed(tid_of(task));
    struct home *home = get_home();
    struct cpu *cpu = get_cpu();
    if (!thread || !home || !cpu || thread->woke) return 0;
    thread->reason = reason_for(task, home, cpu->interrupts & IN_TIMER);
    thread->waker.kind = NOBODY;
    if (cpu->interrupts) return 0;  // The current task only happened to be there.
    identify(&thread->waker, waker, waker);
    thread->waker.tid = tid_of(waker);
    return 0;
}

RAW_TRACEPOINT_PROBE(sched_wakeup) {
    struct thread *thread = followed(tid_of(ctx->args[0]));
    if (!thread || thread->woke) return 0;
    if (thread->asleep) {
        thread->woke = bpf_ktime_get_ns();
    } else {
        thread->reason = MISSED;  // It was woken before it slept, so this is not the reason for its next sleep.
    }
    return 0;
}

RAW_TRACEPOINT_PROBE(sched_switch) {
    u64 previous = ctx->args[1], now = bpf_ktime_get_ns();
    struct home *home = get_home();
    struct cpu *cpu = get_cpu();
    if (!home || !cpu) return 0;
    if (!home->pid_ns) {
        find_home(home, previous);
        return 0;
    }
    struct run *run = &cpu->runs[cpu->next++ & (RUNS - 1)];
    run->start = cpu->switched;
    run->end = cpu->switched = now;
    identify(&run->who, previous, read64(previous + task_struct__group_leader));
    if (cpu->running != previous) run->who.kind = NOBODY;  // A switch was skipped, so others ran in this time too.
    cpu->running = ctx->args[2];
    cpu->interrupts = 0;

    u32 tid = tid_of(previous);
    struct thread *thread = followed(tid);
    if (thread) {
        catch_up(thread, tid, now);
        thread->left = now;
        bool is_preempted = ctx->args[0];  // That can happen after it has set a sleeping state.
        thread->asleep = !is_preempted && read32(previous + task_struct____state);
    }
    tid = tid_of(ctx->args[2]);
    thread = followed(tid);
    if (!thread) return 0;
    struct event event = {.time = now, .tid = tid};
    // The last to run is often a kernel thread that took microseconds, so take the longest of the last few.
    u64 since = thread->woke ? thread->woke : thread->left, longest = 0;
#pragma unroll
    for (int index = 0; index < RUNS; index++) {
        run = &cpu->runs[index];
        u64 start = run->start > since ? run->start : since;
        if (since && run->end > start + longest) {
            longest = run->end - start;
            event.holder = run->who;
        }
    }
    if (thread->asleep) end_sleep(thread, &event);
    send(&event);
    return 0;
}

RAW_TRACEPOINT_PROBE(sched_process_fork) {
    if (!followed(tid_of(ctx->args[0]))) return 0;
    u32 tid = tid_of(ctx->args[1]);
    struct thread thread = {.left = bpf_ktime_get_ns(), .reason = MISSED};
    if (threads.update(&tid, &thread)) count_drop();
    return 0;
}

RAW_TRACEPOINT_PROBE(sched_process_exit) {
    u32 tid = tid_of(ctx->args[0]);
    struct thread *thread = followed(tid);
    if (!thread) return 0;
    catch_up(thread, tid, bpf_ktime_get_ns());
    threads.delete(&tid);
    return 0;
}

// A bio is queued by the thread that wants it, where its request may be issued by any.
RAW_TRACEPOINT_PROBE(block_bio_queue) {
    u64 bio = ctx->args[0];
    struct cpu *cpu = get_cpu();
    struct io io = {bpf_ktime_get_ns(), tid_of(bpf_get_current_task())};
    if (cpu && !cpu->interrupts && followed(io.tid)) {
        if (bios.update(&bio, &io)) count_drop();
    } else if (bios.lookup(&bio)) {
        bios.delete(&bio);
    }
    return 0;
}

RAW_TRACEPOINT_PROBE(block_rq_complete) {
    u64 bio = read64(ctx->args[0] + request__bio);
    struct event event = {.time = bpf_ktime_get_ns(), .reason = BLOCK_IO};
    for (int index = 0; index < MOST_BIOS && bio; index++) {
        struct io *io = bios.lookup(&bio);
        if (io) {
            event.since = io->start;
            event.tid = io->tid;
            bios.delete(&bio);
            send(&event);
        }
        bio = read64(bio + bio__bi_next);
    }
    return 0;
}

static __always_inline int mark(u32 set, u32 cleared) {
    struct cpu *cpu = get_cpu();
    if (cpu) cpu->interrupts = (cpu->interrupts | set) & ~cleared;
    return 0;
}

RAW_TRACEPOINT_PROBE(hrtimer_expire_entry) { return mark(IN_TIMER, 0); }
RAW_TRACEPOINT_PROBE(hrtimer_expire_exit) { return mark(0, IN_TIMER); }
RAW_TRACEPOINT_PROBE(irq_handler_entry) { return mark(IN_IRQ, 0); }
RAW_TRACEPOINT_PROBE(irq_handler_exit) { return mark(0, IN_IRQ); }
RAW_TRACEPOINT_PROBE(softirq_entry) { return mark(IN_SOFTIRQ, 0); }
RAW_TRACEPOINT_PROBE(softirq_exit) { return mark(0, IN_SOFTIRQ); }
