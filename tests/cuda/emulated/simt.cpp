/* Each kernel that is under way has a thread of the host, whose thread-local storage is its shared
 * memory. Only one of those runs at a time. */
#include "simt.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <semaphore>
#include <thread>

namespace simt {
namespace {

constexpr int MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 32 * 1024 + 320; /* Uneven, or all would share a few cache sets. */
constexpr size_t MAX_UNDER_WAY = 16;
constexpr unsigned OPEN = 1;

struct Copy {
    void *to;
    const void *from;
    unsigned bytes;
};

struct Fiber {
    const unsigned *word; /* It can run unless this has `value`. */
    unsigned value;
    uint3 thread;
    void *context[5];
    std::vector<Copy> copies;
};

struct Meeting {
    int arrived;
    unsigned round;

    /* The last to come does `work` and goes on at once. */
    template <class Work> void attend(int count, Work work) {
        if (++arrived < count) return wait_while(&round, round);
        work();
        adjourn();
    }

    void adjourn() {
        arrived = 0;
        round++;
    }
};

struct Warp {
    Meeting meeting;
    void (*work)(void **);
    void *operands[32];
};

/* swapcontext makes a system call, and these jumps do not. */
[[gnu::noinline]] void jump(void **to) {
    __builtin_longjmp(to, 1);
}

[[gnu::noinline]] void switch_context(void **from, void **to) {
    if (!__builtin_setjmp(from)) jump(to);
}

struct Worker;
thread_local Worker *self;
alignas(1024) thread_local char dynamic_shared[MAX_SHARED_BYTES];
Worker &worker_for(size_t kernel);

struct Worker {
    std::binary_semaphore resumed{0}, paused{0};
    const std::vector<Kernel> *kernels;
    size_t index;
    bool busy;
    unsigned previous_ended;

    Fiber fibers[MAX_THREADS];
    Warp warps[MAX_THREADS / 32];
    Meeting whole_block;
    int made, threads, alive, current;
    bool backwards;
    void *home[5];

    const Kernel &kernel() const {
        return (*kernels)[index];
    }

    /* From another thread. Both return once the kernel has ended or waits for the one before. */
    void begin(const std::vector<Kernel> &all, size_t at, bool early) {
        if (busy) fail("too many kernels overlap");
        kernels = &all;
        index = at;
        busy = true;
        previous_ended = !early;
        resume();
    }

    void resume() {
        resumed.release();
        paused.acquire();
    }

    void pause() {
        paused.release();
        resumed.acquire();
    }

    bool can_run(int thread) const {
        return thread < threads && *fibers[thread].word != fibers[thread].value;
    }

    /* A warp keeps its turn for as long as any of its lanes can run. */
    int choose() const {
        int count = (threads + 31) / 32;
        for (int i = 0, warp = current / 32; i < count; i++) {
            for (int j = 1; j <= 32; j++)
                if (int thread = 32 * warp + (current + j) % 32; can_run(thread)) return thread;
            warp = (warp + (backwards ? count - 1 : 1)) % count;
        }
        return -1;
    }

    /* Goes home if no thread can run. */
    void pass_on(void **from) {
        int next = alive ? choose() : -1;
        if (next < 0 && from == home) return;
        if (next < 0) return switch_context(from, home);
        current = next;
        place.thread = fibers[next].thread;
        place.lane = next % 32;
        place.warp = next / 32;
        switch_context(from, fibers[next].context);
    }

    static void fiber_main() {
        switch_context(self->fibers[self->made].context, self->home);
        for (;;) {
            self->kernel().body();
            self->fibers[self->current].copies.clear();
            if (--self->alive == self->whole_block.arrived) self->whole_block.adjourn();
            wait_while(&OPEN, OPEN);
        }
    }

    [[gnu::noinline]] void make_fiber() {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {.ss_sp = malloc(STACK_BYTES), .ss_size = STACK_BYTES};
        makecontext(&context, fiber_main, 0);
        if (!__builtin_setjmp(home)) setcontext(&context);
    }

    void run_block(unsigned number) {
        dim3 grid = place.grid_size;
        place.block = {number % grid.x, number / grid.x % grid.y, number / grid.x / grid.y};
        backwards = !backwards;
        alive = threads;
        current = backwards ? threads - 1 : 0;
        for (int i = 0; i < threads; i++) {
            fibers[i].word = &OPEN;
            fibers[i].value = !OPEN;
        }
        for (pass_on(home); alive; pass_on(home)) {
            if (previous_ended) fail("a block's threads wait for each other");
            pause();
        }
    }

    /* One block starts early if the kernel may. It is another one from launch to launch. */
    void run_kernel(unsigned launches) {
        dim3 size = place.block_size = kernel().block;
        dim3 grid = place.grid_size = kernel().grid;
        threads = int(size.x * size.y * size.z);
        for (; made < threads; made++) make_fiber();
        for (unsigned i = 0; i < unsigned(threads); i++)
            fibers[i].thread = {i % size.x, i / size.x % size.y, i / size.x / size.y};
        memset(dynamic_shared, 0xff, size_t(kernel().shared_bytes));
        unsigned blocks = grid.x * grid.y * grid.z;
        for (unsigned i = 0; i < blocks; i++) run_block((launches + i) % blocks);
    }

    void serve() {
        self = this;
        resumed.acquire();
        for (unsigned launches = 0;; launches++) {
            run_kernel(launches);
            busy = false;
            pause();
        }
    }
};

Worker &worker_for(size_t kernel) {
    static Worker *workers[MAX_UNDER_WAY];
    Worker *&worker = workers[kernel % MAX_UNDER_WAY];
    if (!worker) std::thread(&Worker::serve, worker = new Worker()).detach();
    return *worker;
}

size_t started; /* Kernels, of those that `run` was given. */

} // namespace

void run(const std::vector<Kernel> &kernels) {
    started = 0;
    for (size_t i = 0; i < kernels.size(); i++) {
        Worker &worker = worker_for(i);
        if (started == i) worker.begin(kernels, started++, false);
        worker.previous_ended = true;
        if (worker.busy) worker.resume();
    }
}

void fail(const char *why) {
    fprintf(stderr, "the emulated GPU failed: %s\n", why);
    abort();
}

void wait_while(const unsigned *word, unsigned value) {
    if (*word != value) return;
    Fiber &fiber = self->fibers[self->current];
    fiber.word = word;
    fiber.value = value;
    self->pass_on(fiber.context);
}

void meet(void *operands, void (*work)(void **)) {
    Warp &warp = self->warps[place.warp];
    if (warp.meeting.arrived && warp.work != work) fail("a warp's lanes have diverged");
    warp.work = work;
    warp.operands[place.lane] = operands;
    warp.meeting.attend(32, [&] { work(warp.operands); });
}

void sync_threads() {
    self->whole_block.attend(self->alive, [] {});
}

void allow_next_kernel() {
    const std::vector<Kernel> &kernels = *self->kernels;
    size_t next = self->index + 1;
    if (started == next && next < kernels.size() && kernels[next].overlaps)
        worker_for(next).begin(kernels, started++, true);
}

void await_previous_kernel() {
    wait_while(&self->previous_ended, false);
}

/* Variables that a kernel declares lie before or after the dynamic memory. */
unsigned shared_address(const void *pointer) {
    return unsigned(static_cast<const char *>(pointer) - dynamic_shared) + DYNAMIC_SHARED;
}

void *shared_pointer(unsigned address, unsigned bytes, unsigned alignment) {
    int offset = int(address - DYNAMIC_SHARED);
    if (address % alignment) fail("a shared address is misaligned");
    if (offset >= 0 && offset < MAX_SHARED_BYTES &&
        offset + int(bytes) > self->kernel().shared_bytes)
        fail("a shared address is out of bounds");
    return reinterpret_cast<void *>(reinterpret_cast<intptr_t>(dynamic_shared) + offset);
}

void start_copy(unsigned to, const void *from, unsigned bytes) {
    if (reinterpret_cast<uintptr_t>(from) % bytes) fail("a copy's source is misaligned");
    self->fibers[self->current].copies.push_back({shared_pointer(to, bytes, bytes), from, bytes});
}

void finish_copies() {
    std::vector<Copy> &copies = self->fibers[self->current].copies;
    for (const Copy &c : copies) c.from ? memcpy(c.to, c.from, c.bytes) : memset(c.to, 0, c.bytes);
    copies.clear();
}

} // namespace simt
