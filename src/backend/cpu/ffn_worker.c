#include "backend/cpu/ffn_worker.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "backend/cpu/cpu.h"
#include "base/clock.h"

/* Per task of the down product. One expert then gives 16 threads a task each. */
#define DOWN_TASK_BYTES (36 * QW_KIB)
enum { MEASURED_ROUNDS = 8, MEASURED_EXPERTS = 4 };

struct qw_ffn_worker {
    const qw_weights *weights;
    const qw_kernels *kernels;
    qw_pool *pool;
    qw_ffn_mailbox mailbox;
    size_t width;                  /* Of an expert. */
    qw_input_group *token_groups;  /* [token][hidden / 32] */
    qw_inputs inputs, activations; /* A row per route. */

    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    atomic_bool awake;
    bool closing;
};

typedef struct {
    const qw_ffn_worker *worker;
    qw_ffn_matrices matrices;
    const qw_ffn_route *routes;
    size_t starts[QW_FFN_ROUTES + 1]; /* Of each expert's routes. */
    size_t down_rows, down_tasks;     /* Of a task, and per expert. */
} job;

/* A task makes one group of an expert's activations. */
static void gate_and_up(void *context, size_t task, size_t thread) {
    const job *j = context;
    const qw_ffn_worker *w = j->worker;
    size_t groups = w->width / QW_GROUP_COLS;
    size_t first = j->starts[task / groups];
    size_t count = j->starts[task / groups + 1] - first;
    size_t group = task % groups;
    float results[2][QW_FFN_TOKENS][QW_GROUP_COLS];
    for (size_t m = 0; m < 2; m++) {
        size_t row = j->routes[first].expert * w->width + group * QW_GROUP_COLS;
        qw_matrix part = qw_matrix_rows(&j->matrices.of[m], row, QW_GROUP_COLS);
        qw_cpu_multiply(w->kernels, &part, qw_inputs_from(w->inputs, first), count,
                        (qw_rows){results[m][0], QW_GROUP_COLS}, false);
    }
    for (size_t i = 0; i < count; i++) {
        qw_inputs out = qw_inputs_from(w->activations, first + i);
        float *floats = out.floats.data + group * QW_GROUP_COLS;
        w->kernels->silu_gate(floats, results[QW_FFN_UP][i], results[QW_FFN_GATE][i],
                              QW_GROUP_COLS);
        w->kernels->quantize(out.groups + group, floats, 1);
    }
}

static void down(void *context, size_t task, size_t thread) {
    const job *j = context;
    const qw_ffn_worker *w = j->worker;
    size_t hidden = w->weights->shape.hidden;
    size_t first = j->starts[task / j->down_tasks];
    size_t row = task % j->down_tasks * j->down_rows;
    qw_matrix part =
        qw_matrix_rows(&j->matrices.of[QW_FFN_DOWN], j->routes[first].expert * hidden + row,
                       qw_min(j->down_rows, hidden - row));
    qw_cpu_multiply(w->kernels, &part, qw_inputs_from(w->activations, first),
                    j->starts[task / j->down_tasks + 1] - first,
                    (qw_rows){w->mailbox.outputs + first * hidden + row, hidden}, false);
}

static void compute(const qw_ffn_worker *w, qw_ffn_matrices matrices, const qw_ffn_request *r) {
    size_t hidden = w->weights->shape.hidden;
    size_t groups = w->inputs.group_stride;
    job j = {w, matrices, r->routes};
    w->kernels->quantize(w->token_groups, w->mailbox.inputs, r->tokens * groups);
    size_t experts = 0;
    for (size_t i = 0; i < r->count; i++) {
        if (i == 0 || r->routes[i].expert != r->routes[i - 1].expert) j.starts[experts++] = i;
        memcpy(w->inputs.groups + i * groups, w->token_groups + r->routes[i].token * groups,
               groups * sizeof *w->token_groups);
    }
    j.starts[experts] = r->count;
    qw_pool_run(w->pool, experts * (w->width / QW_GROUP_COLS), gate_and_up, &j);
    j.down_rows =
        QW_TILE_ROWS * qw_div_up(DOWN_TASK_BYTES, qw_matrix_tile_bytes(&matrices.of[QW_FFN_DOWN]));
    j.down_tasks = qw_div_up(hidden, j.down_rows);
    qw_pool_run(w->pool, experts * j.down_tasks, down, &j);
}

/* The request's counters are no atomic types, because the GPU's compiler reads the same struct. */
static void answer_while_awake(qw_ffn_worker *w) {
    qw_ffn_request *r = w->mailbox.request;
    uint32_t answered = r->answered;
    for (size_t spin = 0; atomic_load(&w->awake); spin++) {
        uint32_t asked = __atomic_load_n(&r->asked, __ATOMIC_ACQUIRE);
        if (asked == answered) {
            qw_spin(spin);
            continue;
        }
        compute(w, qw_weights_offloadable(w->weights, r->layer), r);
        answered = asked;
        __atomic_store_n(&r->answered, answered, __ATOMIC_RELEASE);
    }
}

static void *work(void *context) {
    qw_ffn_worker *w = context;
    for (bool closing = false; !closing;) {
        answer_while_awake(w);
        pthread_mutex_lock(&w->lock);
        while (!atomic_load(&w->awake) && !w->closing) pthread_cond_wait(&w->changed, &w->lock);
        closing = w->closing;
        pthread_mutex_unlock(&w->lock);
    }
    return NULL;
}

static void free_worker(qw_ffn_worker *w) {
    pthread_cond_destroy(&w->changed);
    pthread_mutex_destroy(&w->lock);
    free(w->token_groups);
    free(w->inputs.groups);
    free(w->activations.groups);
    free(w->activations.floats.data);
    free(w);
}

qw_status qw_ffn_worker_open(const qw_weights *weights, const qw_kernels *kernels, qw_pool *pool,
                             qw_ffn_mailbox mailbox, qw_ffn_worker **out, qw_error *err) {
    const qw_shape *s = &weights->shape;
    size_t routes = QW_FFN_TOKENS * qw_max(s->active_experts, 1);
    size_t width = s->experts ? s->expert_ffn : s->ffn;
    size_t groups = s->hidden / QW_GROUP_COLS;
    qw_ffn_worker *w = qw_alloc(1, sizeof *w);
    *w = (qw_ffn_worker){
        weights,
        kernels,
        pool,
        mailbox,
        width,
        qw_alloc(QW_FFN_TOKENS * groups, sizeof(qw_input_group)),
        {{mailbox.inputs, s->hidden}, qw_alloc(routes * groups, sizeof(qw_input_group)), groups},
        {{qw_alloc(routes * width, sizeof(float)), width},
         qw_alloc(routes * width / QW_GROUP_COLS, sizeof(qw_input_group)),
         width / QW_GROUP_COLS},
    };
    if (s->experts) w->inputs.floats.data = NULL; /* Its rows are tokens and not routes. */
    pthread_mutex_init(&w->lock, NULL);
    pthread_cond_init(&w->changed, NULL);
    int failure = pthread_create(&w->thread, NULL, work, w);
    *out = failure ? NULL : w;
    if (!failure) return QW_OK;
    free_worker(w);
    return QW_FAIL(err, QW_NO_MEMORY, "cannot start a thread: %s", strerror(failure));
}

static void set_state(qw_ffn_worker *w, bool awake, bool closing) {
    pthread_mutex_lock(&w->lock);
    atomic_store(&w->awake, awake);
    w->closing = closing;
    pthread_mutex_unlock(&w->lock);
    pthread_cond_signal(&w->changed);
}

void qw_ffn_worker_close(qw_ffn_worker *worker) {
    if (!worker) return;
    set_state(worker, false, true);
    pthread_join(worker->thread, NULL);
    free_worker(worker);
}

void qw_ffn_worker_set_awake(qw_ffn_worker *worker, bool awake) {
    set_state(worker, awake, false);
}

/* Each round takes the first layer's matrices from other memory, so that no cache has them. */
double qw_ffn_worker_measure(qw_ffn_worker *worker, const uint8_t *memory) {
    const qw_weights *weights = worker->weights;
    size_t experts = qw_max(weights->shape.experts, 1);
    qw_ffn_request request = {.tokens = 1, .count = (uint32_t)qw_min(MEASURED_EXPERTS, experts)};
    for (uint32_t i = 0; i < request.count; i++) request.routes[i].expert = (uint16_t)i;
    qw_ffn_matrices matrices = qw_weights_offloadable(weights, 0);
    double best = 0;
    for (size_t round = 0, used = 0; round < MEASURED_ROUNDS; round++) {
        size_t before = used;
        for (size_t m = 0; m < QW_FFN_MATRICES; m++) {
            matrices.of[m].data = memory + qw_min(used, weights->host_bytes);
            used += qw_matrix_bytes(&matrices.of[m]);
        }
        if (used > weights->host_bytes) break;
        double start = qw_now();
        compute(worker, matrices, &request);
        best = fmax(best,
                    (double)(used - before) * request.count / (double)experts / (qw_now() - start));
    }
    return best;
}
