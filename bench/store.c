/* Times the store with bytes of Qwen3.5-122B-A10B's sizes, through the real engine and the CPU's
 * real KV cache. Only the forward pass is replaced: it takes a set time and appends random rows.
 * Usage: bench_store DIR [restore|save|loops|index]. It needs 25 GiB in DIR, which it empties. */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/machine.h"
#include "engine/engine.h"

enum { VOCAB = 256, BATCH = 256, DEPTH = 130000, OPENING = 3, ROUNDS = 5 };

typedef struct {
    const char *dir;
    qw_weights weights; /* Only its shape. */
    qw_pool *pool;
    qw_backend *backend;
    qw_backend_ops ops;
    void *rows;
    double token_seconds;
    qw_store *store;
    qw_engine *engine;
} bench;

/* The operations have no context to reach the bench through, but they lie inside it. */
static bench *bench_of(const qw_backend *backend) {
    return (bench *)((const char *)backend->ops - offsetof(bench, ops));
}

static void must(qw_status st, const qw_error *err) {
    if (st == QW_OK) return;
    fprintf(stderr, "bench_store: %s\n", err->message);
    exit(1);
}

/* Only prompts are run, as every reply is one token. */
static qw_status paced_run(qw_backend *backend, const qw_span *spans, size_t count, qw_error *err) {
    bench *b = bench_of(backend);
    double until = qw_now();
    for (const qw_span *span = spans; span < spans + count; span++) {
        size_t first = span->seq->length;
        backend->ops->set_length(backend, span->seq, first + span->count);
        QW_TRY(
            backend->ops->load(backend, span->seq, QW_PLANE_KV, first, span->count, b->rows, err));
        if (span->snapshot)
            QW_TRY(backend->ops->copy_state(backend, span->snapshot, span->seq, err));
        if (span->logits) memset(span->logits, 0, VOCAB * sizeof *span->logits);
        until += (double)span->count * b->token_seconds;
    }
    if (qw_now() < until) usleep((useconds_t)((until - qw_now()) * 1e6));
    return QW_OK;
}

static qw_str spell(const void *context, qw_token token, bool *control) {
    static const char LETTERS[] = "abcdefghijklmnopqrstuvwxyz\n";
    *control = false;
    return (qw_str){LETTERS + token % 23, 4};
}

static const qw_spelling SPELLING = {spell, NULL, VOCAB};

static void open_store(bench *b) {
    const qw_shape *shape = &b->weights.shape;
    b->store = qw_store_open(
        &(qw_store_config){.fs = qw_fs_posix(),
                           .dir = b->dir,
                           .limits = {0, 0.8},
                           .namespace_count = 1,
                           .queue_bytes = qw_queue_bytes(shape, qw_default_interval(shape))});
}

static void start(bench *b, bool with_store) {
    qw_error err;
    must(qw_cpu_open(&b->weights, b->pool, NULL, &b->backend, &err), &err);
    b->ops = *b->backend->ops;
    b->ops.run = paced_run;
    b->backend->best_prefill = BATCH;
    b->backend->ops = &b->ops;
    b->store = NULL;
    if (with_store) open_store(b);
    qw_engine_config config = {.backend = b->backend,
                               .store = b->store,
                               .spelling = SPELLING,
                               .budget = {.limit_bytes = 16 * QW_GIB,
                                          .token_bytes = 1,
                                          .context = 262144,
                                          .max_sequences = 4,
                                          .system_root = ""},
                               .policy = {qw_default_interval(&b->weights.shape), QW_MIN_GAIN, 16},
                               .deadline_seconds = 30,
                               .idle_seconds = 15};
    must(qw_engine_open(&config, &b->engine, &err), &err);
}

/* Returns the bytes that the store wrote. */
static size_t stop(bench *b, bool clear) {
    qw_error err;
    qw_engine_close(b->engine);
    size_t written = b->store ? qw_store_get_stats(b->store).written_bytes : 0;
    if (b->store && clear) must(qw_store_clear(b->store, &err), &err);
    qw_store_close(b->store);
    b->backend->ops->close(b->backend);
    return written;
}

/* A conversation whose every reply is one token, and calls a tool. */
typedef struct {
    bench *bench;
    uint64_t seed;
    qw_tokens tokens;
    qw_outcome outcome;
    atomic_bool ended;
    size_t computed;
    double tool_seconds;
} client;

static qw_steering steer(void *context) {
    return (qw_steering){QW_NO_TOKEN};
}

static qw_verdict on_token(void *context, const qw_sample *sample, bool last) {
    return (qw_verdict){true, true, true};
}

static void on_end(void *context, const qw_outcome *outcome) {
    client *c = context;
    c->outcome = *outcome;
    atomic_store(&c->ended, true);
}

static void ask(client *c, size_t more) {
    for (size_t i = 0; i < more; i++)
        QW_PUSH(&c->tokens, (qw_token)(qw_random_next(&c->seed) % 23));
    qw_mark undo = {c->tokens.count - OPENING, QW_SAVE_UNDO};
    qw_request request = {.prompt = c->tokens.items,
                          .prompt_count = c->tokens.count,
                          .marks = &undo,
                          .mark_count = 1,
                          .sampling = {.repetition_penalty = 1, .top_p = 1},
                          .max_tokens = 1,
                          .steer = steer,
                          .on_token = on_token,
                          .on_end = on_end,
                          .context = c};
    qw_error err;
    atomic_store(&c->ended, false);
    must(qw_engine_submit(c->bench->engine, &request, &err), &err);
    while (!atomic_load(&c->ended)) usleep(2000);
    must(c->outcome.status, &c->outcome.error);
    c->computed += c->outcome.computed_tokens;
}

/* Drops every checkpoint from the page cache. With `read_them`, first reads them all as plainly as
 * possible, and returns the bytes per second. */
static double pass_over_files(const bench *b, bool read_them) {
    size_t count = 0;
    size_t bytes = 0;
    qw_listing *all = qw_store_list(b->store, &count);
    char *block = qw_alloc(2 * QW_MIB, 1);
    double began = qw_now();
    for (size_t i = 0; i < (read_them ? count : 2 * count); i++) {
        char *path = qw_format("%s/%s.%s", b->dir,
                               qw_digest_hex(all[i < count ? i : i - count].about.id).text,
                               i < count ? "seg" : "snap");
        int fd = open(path, O_RDONLY);
        for (ssize_t got = read_them; fd >= 0 && got > 0; bytes += got > 0 ? (size_t)got : 0)
            got = read(fd, block, 2 * QW_MIB);
#ifdef POSIX_FADV_DONTNEED
        if (fd >= 0 && !read_them) posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
#endif
        if (fd >= 0) close(fd);
        free(path);
    }
    double rate = (double)bytes / (qw_now() - began);
    free(block);
    free(all);
    return rate;
}

/* "VmRSS:" or "VmHWM:", in MiB; 0 where there is no /proc. */
static double memory_mib(const char *key) {
    qw_buf status = {0};
    qw_error ignored;
    const char *at = qw_file_read("/proc/self/status", QW_MIB, &status, &ignored) == QW_OK
                         ? strstr(status.data, key)
                         : NULL;
    double mib = at ? strtod(at + strlen(key), NULL) / 1024 : 0;
    qw_buf_free(&status);
    return mib;
}

static void reset_peak_memory(void) {
    int fd = open("/proc/self/clear_refs", O_WRONLY);
    if (fd >= 0 && qw_write_all(fd, "5", 1) == 0) close(fd);
}

/* The other limit on a restore into a new process: how fast the system hands out zeroed memory. */
static double first_touch_rate(size_t bytes) {
    qw_error err;
    qw_pages pages;
    must(qw_pages_alloc(bytes, &pages, &err), &err);
    double began = qw_now();
    for (size_t at = 0; at < bytes; at += 4 * QW_KIB) ((volatile char *)pages.data)[at] = 1;
    double rate = (double)bytes / (qw_now() - began);
    qw_pages_free(&pages);
    return rate;
}

static double restore_rate(bench *b, client *c) {
    qw_engine_forget(b->engine);
    pass_over_files(b, false);
    ask(c, 0);
    if (c->outcome.cached_tokens != DEPTH - OPENING) abort();
    return (double)c->outcome.restored_bytes / c->outcome.restore_seconds;
}

static void time_restores(bench *b) {
    const qw_shape *shape = &b->weights.shape;
    size_t sequence = DEPTH * qw_shape_kv_row_bytes(shape) + qw_shape_state_bytes(shape);
    client c = {.bench = b, .seed = 1};
    start(b, true);
    ask(&c, DEPTH);
    stop(b, false);
    for (int round = 1; round <= ROUNDS; round++) {
        double before = memory_mib("VmRSS:");
        start(b, true);
        pass_over_files(b, false);
        double disk = pass_over_files(b, true);
        pass_over_files(b, false);
        double touch = first_touch_rate(sequence);
        reset_peak_memory();
        double fresh = restore_rate(b, &c);
        double beyond = memory_mib("VmHWM:") - before - (double)sequence / QW_MIB;
        double held = restore_rate(b, &c);
        printf("130,000 tokens, in GB/s: disk %.2f, new memory %.2f; restore after a start %.2f "
               "(%.0f%%), "
               "at a switch %.2f (%.0f%%); %.0f MiB beyond the sequence\n",
               disk / 1e9, touch / 1e9, fresh / 1e9, 100 * fresh / disk, held / 1e9,
               100 * held / disk, beyond);
        stop(b, round == ROUNDS);
    }
    free(c.tokens.items);
}

static void time_saving(bench *b, double tokens_per_second) {
    double seconds[2];
    b->token_seconds = 1 / tokens_per_second;
    for (int saving = 0; saving < 2; saving++) {
        client c = {.bench = b, .seed = 2};
        start(b, saving);
        ask(&c, 4 * qw_default_interval(&b->weights.shape) + 100);
        seconds[saving] = c.outcome.first_token_seconds;
        stop(b, true);
        free(c.tokens.items);
    }
    b->token_seconds = 0;
    printf("saving slows a prefill of %.0f tokens/s by %.1f%% (%.2f s against %.2f s)\n",
           tokens_per_second, 100 * (seconds[1] / seconds[0] - 1), seconds[1], seconds[0]);
}

static void *run_tool_loop(void *context) {
    client *c = context;
    for (int turn = 0; turn < 100; turn++) {
        ask(c, 1000);
        usleep((useconds_t)(c->tool_seconds * 1e6));
    }
    return NULL;
}

static void count_writes(bench *b, size_t loops) {
    client clients[3] = {0};
    pthread_t threads[3];
    size_t computed = 0;
    b->token_seconds = 1 / 13000.0;
    start(b, true);
    for (size_t i = 0; i < loops; i++) {
        clients[i] = (client){.bench = b, .seed = 10 + i, .tool_seconds = 0.02};
        if (pthread_create(&threads[i], NULL, run_tool_loop, &clients[i]) != 0) abort();
    }
    for (size_t i = 0; i < loops; i++) {
        pthread_join(threads[i], NULL);
        computed += clients[i].computed;
        free(clients[i].tokens.items);
    }
    size_t kv_bytes = loops * 100000 * qw_shape_kv_row_bytes(&b->weights.shape);
    printf("%zu tool loops of 100 turns to 100,000 tokens wrote %.2f times their KV, and computed "
           "%zu tokens\n",
           loops, (double)stop(b, true) / (double)kv_bytes, computed);
    b->token_seconds = 0;
}

static void put_small_checkpoint(qw_store *store, const qw_key *key, const qw_checkpoint *parent,
                                 size_t end, qw_checkpoint *out) {
    qw_error err;
    qw_checkpoint_write write = {.epoch = qw_store_known_epoch(store),
                                 .parent = parent,
                                 .key = key,
                                 .end_token = end,
                                 .payloads = {{{{1, 1, 8 * QW_KIB}}, 1}, {{{2, 1, 1}}, 1}}};
    must(qw_store_begin_write(store, &write, &err), &err);
    if (!qw_store_commit_write(store, &write, out)) abort();
}

/* Conversations of ten checkpoints, each of 2,048 tokens. Opening reads no payload, so they are
 * small. */
static void time_index(bench *b) {
    qw_error err;
    qw_key key = qw_key_make(SPELLING, 0);
    qw_path path = {0};
    uint64_t seed = 3;
    open_store(b);
    for (size_t count = 0, goal = 1000; goal <= 100000; goal *= 10) {
        for (qw_checkpoint last = {0}; count < goal; count++) {
            if (count % 10 == 0) qw_key_truncate(&key, 0);
            for (size_t i = 0; i < 2048; i++)
                qw_key_append(&key, &(qw_token){(qw_token)(qw_random_next(&seed) % 23)}, 1);
            put_small_checkpoint(b->store, &key, count % 10 ? &last : NULL, key.tokens.count,
                                 &last);
        }
        qw_store_flush(b->store);
        pass_over_files(b, false);
        qw_store_close(b->store);
        double began = qw_now();
        open_store(b);
        double opened = qw_now();
        while (key.tokens.count < DEPTH) qw_key_append(&key, &(qw_token){1}, 1);
        double looked = qw_now();
        for (int i = 0; i < 100; i++) qw_store_find(b->store, &key, 0, DEPTH - 1, &path);
        double planned = qw_now();
        qw_store_prune(b->store);
        struct rusage usage;
        getrusage(RUSAGE_SELF, &usage);
        printf("%zu checkpoints open in %.3f s from disk; a lookup of 130,000 tokens takes %.2f ms "
               "and finds %zu; planning an eviction takes %.1f ms; peak memory %ld KiB\n",
               goal, opened - began, (planned - looked) * 10, qw_path_end(&path),
               (qw_now() - planned) * 1000, usage.ru_maxrss);
    }
    must(qw_store_clear(b->store, &err), &err);
    qw_store_close(b->store);
    qw_key_free(&key);
    free(path.items);
}

int main(int argc, char **argv) {
    if (argc < 2) {
        fputs("usage: bench_store DIR [restore|save|loops|index]\n", stderr);
        return 2;
    }
    qw_error err;
    bench b = {.dir = argv[1]};
    b.weights.shape = (qw_shape){.layers = 48,
                                 .hidden = 64,
                                 .ffn = 64,
                                 .vocab = VOCAB,
                                 .heads = 32,
                                 .kv_heads = 2,
                                 .head_dim = 256,
                                 .key_heads = 16,
                                 .value_heads = 64};
    qw_shape_set_period(&b.weights.shape, 4);
    size_t words = BATCH * qw_shape_kv_row_bytes(&b.weights.shape) / sizeof(uint64_t);
    b.rows = qw_alloc(words, sizeof(uint64_t));
    for (size_t i = 0; i < words; i++) ((uint64_t *)b.rows)[i] = qw_mix64(i);
    must(qw_pool_create(qw_machine_cores(), &b.pool, &err), &err);
    setvbuf(stdout, NULL, _IOLBF, 0);
    const char *parts = argc > 2 ? argv[2] : "restore save loops index";
    if (strstr(parts, "restore")) time_restores(&b);
    if (strstr(parts, "save")) time_saving(&b, 700);
    if (strstr(parts, "save")) time_saving(&b, 13000);
    if (strstr(parts, "loops")) count_writes(&b, 1);
    if (strstr(parts, "loops")) count_writes(&b, 3);
    if (strstr(parts, "index")) time_index(&b);
    qw_pool_destroy(b.pool);
    free(b.rows);
    return 0;
}
