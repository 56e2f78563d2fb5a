/* Times what a constraint adds to each generated token, beside a model's decode step.
 *
 * The vocabulary is a real one, extended to the model's size with made-up tokens that are as long
 * as real ones. The logits are noise, with the next token of a fixed reply far ahead. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "backend/one_seq.h"
#include "base/clock.h"
#include "engine/sampler.h"
#include "formats/gguf_header.h"
#include "reply/constraint.h"
#include "tool.h"

enum { ROUNDS = 5, STEPS = 32, TOPK = 512 };
#define AHEAD 12.0F /* How far the wanted token leads the largest noise, in nats. */

static const char USAGE[] =
    "Usage: bench_masks MODEL --vocabulary FILE [FLAGS]\n\n"
    "Prints the CPU time that masks add to a token, and its share of MODEL's decode step.\n";

static const qw_flag FLAGS[] = {
    {"vocabulary", QW_FLAG_TEXT, 0, "FILE", "a GGUF file with a real tokenizer"},
    {0},
};

static const char SCHEMA[] =
    "{\"type\": \"object\", \"required\": [\"path\", \"title\", \"content\", \"edits\"], "
    "\"properties\": {"
    "\"path\": {\"type\": \"string\"}, \"title\": {\"type\": \"string\", \"maxLength\": 36},"
    "\"content\": {\"type\": \"string\"}, \"edits\": {\"type\": \"array\", \"items\": {\"anyOf\": ["
    "{\"type\": \"null\"}, {\"type\": \"object\", \"properties\": {"
    "\"kind\": {\"enum\": [\"insert\", \"delete\"]}, \"line\": {\"type\": \"integer\", "
    "\"minimum\": 1},"
    "\"done\": {\"type\": \"boolean\"}}}]}}}}";

#define TITLE "Fix the check of the buffer's length"
#define CODE(BREAK, QUOTE)                                                                         \
    "/* Reads one line, and says whether there was any. */" BREAK                                  \
    "static bool read_line(FILE *file, char *line, size_t size) {" BREAK                           \
    "    for (size_t i = 0; i < size; i++) line[i] = 0;" BREAK                                     \
    "    if (!fgets(line, size, file)) return fail(" QUOTE "the file ends early" QUOTE ");" BREAK  \
    "    return true;" BREAK "}"
#define EDITS                                                                                      \
    "[{\"kind\": \"insert\", \"line\": 120, \"done\": true}, null, {\"kind\": \"delete\", "        \
    "\"line\": 7}]"

static const char *const REPLIES[] = {
    "{\n  \"path\": \"src/base/file.c\",\n  \"title\": \"" TITLE
    "\",\n  \"content\": \"" CODE("\\n", "\\\"") "\",\n  \"edits\": " EDITS "\n}<|im_end|>",
    "<tool_call>\n<function=write>\n<parameter=path>\nsrc/base/file.c\n</"
    "parameter>\n<parameter=title>\n" TITLE "\n</parameter>\n<parameter=content>\n" CODE(
        "\n", "\"") "\n</parameter>\n<parameter=edits>\n" EDITS
                    "\n</parameter>\n</function>\n</tool_call><|im_end|>",
};

typedef struct {
    qw_tokenizer *real, *extended;
    qw_token_index *index;
    qw_json *schema;
    float *noise, *logits, best_noise;
    qw_topk topk; /* Of the noise. */
    double step_seconds;
} rig;

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static qw_status load_tokenizer(const char *path, qw_tokenizer **out, qw_error *err) {
    if (!path) return QW_FAIL(err, QW_INVALID, "--vocabulary is missing; see --help");
    qw_catalog catalog = {0};
    qw_gguf_header header = {0};
    qw_status st = qw_catalog_add_file(&catalog, path, err);
    if (st == QW_OK) st = qw_gguf_header_read(&catalog, &header, err);
    if (st == QW_OK) st = qw_tokenizer_from_gguf(&header, out, err);
    if (st != QW_OK) qw_error_prefix(err, "%s", path);
    qw_gguf_header_free(&header);
    qw_catalog_free(&catalog);
    return st;
}

/* A made-up token is a real one with another letter in one place, or else with one more. */
static qw_tokenizer *extend(const qw_vocab *real, size_t size) {
    assert(real->size > 0);
    qw_tokenizer *tokenizer = qw_alloc(1, sizeof *tokenizer);
    qw_vocab *vocab = &tokenizer->vocab;
    qw_vocab_init(vocab, size, 0);
    for (qw_token id = 0; (size_t)id < real->size; id++) {
        if (real->pieces[id].control)
            qw_vocab_add_control(vocab, id, qw_vocab_piece(real, id));
        else if (real->pieces[id].size > 0)
            qw_vocab_add(vocab, id, qw_vocab_piece(real, id));
    }
    uint64_t seed = 1;
    qw_buf made = {0};
    for (size_t id = real->size; id < size;) {
        qw_buf_truncate(&made, 0);
        qw_buf_append(&made, qw_vocab_piece(real, (qw_token)(qw_random_next(&seed) % real->size)));
        if (made.size == 0) continue;
        char *place = made.data + qw_random_next(&seed) % made.size;
        if (*place < 'a' || *place > 'z') place = qw_buf_extend(&made, 1);
        *place = (char)('a' + qw_random_next(&seed) % 26);
        if (qw_vocab_find(vocab, qw_buf_str(&made)) == QW_NO_TOKEN)
            qw_vocab_add(vocab, (qw_token)id++, qw_buf_str(&made));
    }
    qw_buf_free(&made);
    return tokenizer;
}

static int highest_first(const void *a, const void *b) {
    return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b);
}

static void make_noise(rig *r, size_t size) {
    r->noise = qw_alloc(size, sizeof *r->noise);
    uint64_t seed = 2;
    for (size_t i = 0; i < size * 12; i++)
        r->noise[i / 12] += 2 * ((float)(qw_random_next(&seed) >> 40) * 0x1p-24F - 0.5F);
    r->logits = qw_clone(r->noise, size, sizeof *r->noise);
    qsort(r->logits, size, sizeof *r->logits, highest_first);
    r->best_noise = r->logits[0];
    for (size_t i = 0; i < size; i++)
        if (r->noise[i] > r->logits[TOPK])
            r->topk.best[r->topk.count++] = (qw_scored){(qw_token)i, r->noise[i]};
}

typedef struct {
    const char *name;
    size_t top_k;
    bool topks;
} method;

typedef struct {
    double seconds;
    size_t whole_rows;
} cost;

/* One token, as the engine samples it. `constraint` may be NULL. */
static qw_status sample(rig *r, qw_sampler *sampler, qw_constraint *constraint, method how,
                        qw_token wanted, cost *total, qw_error *err) {
    size_t size = r->extended->vocab.size;
    qw_logit_row row = {r->logits, size, size};
    memcpy(r->logits, r->noise, size * sizeof *r->noise);
    r->logits[wanted] = r->best_noise + AHEAD;
    qw_topk list = r->topk;
    size_t at = 0;
    while (at < list.count && list.best[at].token != wanted) at++;
    list.count += at == list.count;
    list.best[at] = (qw_scored){wanted, r->logits[wanted]};

    double start = cpu_seconds();
    qw_steering steering = {QW_NO_TOKEN, constraint ? qw_constraint_mask(constraint) : NULL};
    qw_sample drawn;
    bool settled = how.topks && qw_sampler_next_among(sampler, &row, &list, steering, &drawn);
    if (!settled) QW_TRY(qw_sampler_next(sampler, &row, steering, &drawn, err));
    if (drawn.chosen.token != wanted || (constraint && !qw_constraint_take(constraint, wanted)))
        return QW_FAIL(err, QW_CORRUPT, "the token %d of the reply was not drawn", wanted);
    total->seconds += cpu_seconds() - start;
    total->whole_rows += !settled;
    return QW_OK;
}

/* The best of some rounds. Without a conversation the reply is free. */
static qw_status time_reply(rig *r, const qw_conversation *c, const qw_tokens *reply, method how,
                            cost *best, qw_error *err) {
    qw_status st = QW_OK;
    *best = (cost){.seconds = (double)INFINITY};
    for (int round = 0; round < ROUNDS && st == QW_OK; round++) {
        qw_constraint *constraint = NULL;
        if (c)
            QW_TRY(qw_constraint_create(c, r->extended, r->index, (qw_reply_layout){0}, &constraint,
                                        err));
        qw_sampler sampler = {
            {.repetition_penalty = 1, .temperature = 0.6F, .top_k = how.top_k, .top_p = 0.95F}};
        cost total = {0};
        for (size_t i = 0; i < reply->count && st == QW_OK; i++)
            st = sample(r, &sampler, constraint, how, reply->items[i], &total, err);
        if (total.seconds < best->seconds) *best = total;
        qw_sampler_free(&sampler);
        qw_constraint_free(constraint);
    }
    return st;
}

static qw_status report(rig *r, bool calls, qw_error *err) {
    static const method METHODS[] = {{"top-k 20", 20}, {"no top-k", 0}, {"topk", 20, true}};
    qw_tool tool = {QW_STR("write"), .parameters = r->schema};
    qw_conversation c = {.format = {.wanted = true, .schema = r->schema}};
    if (calls) c = (qw_conversation){.tools = {&tool, 1}, .call_policy = QW_CALLS_REQUIRED};
    qw_tokens reply = {0};
    qw_encoding whole = {.parse_control = true, .max_tokens = SIZE_MAX};
    qw_status st = qw_tokenizer_encode(r->real, qw_str_of(REPLIES[calls]), whole, &reply, err);
    for (const method *how = METHODS; how < METHODS + QW_COUNT(METHODS) && st == QW_OK; how++) {
        cost bare = {0};
        cost masked = {0};
        st = time_reply(r, NULL, &reply, *how, &bare, err);
        if (st == QW_OK) st = time_reply(r, &c, &reply, *how, &masked, err);
        if (st != QW_OK) break;
        double count = (double)reply.count;
        double added = (masked.seconds - bare.seconds) / count;
        printf("| %s | %s | %.0f | %.0f | %.2f%% | %zu of %zu |\n", calls ? "call" : "JSON",
               how->name, bare.seconds / count * 1e6, masked.seconds / count * 1e6,
               100 * added / r->step_seconds, masked.whole_rows, reply.count);
    }
    free(reply.items);
    return st;
}

/* The fastest decode step, beside which the masks cost the largest share. */
static qw_status time_step(qw_backend *backend, rig *r, qw_error *err) {
    qw_seq *seq = NULL;
    QW_TRY(backend->ops->open_seq(backend, &seq, err));
    qw_status st = backend->ops->reserve(backend, seq, STEPS, err);
    r->step_seconds = (double)INFINITY;
    for (qw_token token = 0; token < STEPS && st == QW_OK; token++) {
        double start = qw_now();
        st = qw_backend_decode(backend, seq, token, r->logits, err);
        r->step_seconds = fmin(r->step_seconds, qw_now() - start);
    }
    backend->ops->close_seq(backend, seq);
    return st;
}

static qw_status measure(qw_runtime *runtime, const void *fields, qw_error *err) {
    rig r = {0};
    QW_TRY(load_tokenizer(*(const char *const *)fields, &r.real, err));
    size_t size = qw_max(runtime->setup.backend->shape->vocab, r.real->vocab.size);
    r.extended = extend(&r.real->vocab, size);
    make_noise(&r, size);
    double start = cpu_seconds();
    r.index = qw_token_index_create(&r.extended->vocab);
    double index_seconds = cpu_seconds() - start;
    qw_status st = qw_json_parse(qw_str_of(SCHEMA), SIZE_MAX, &r.schema, err);
    if (st == QW_OK) st = time_step(runtime->setup.backend, &r, err);
    if (st == QW_OK) {
        size_t made_up = size - r.real->vocab.size;
        size_t real_bytes = r.real->vocab.text.size;
        printf("%zu real tokens of %.1f bytes on average, and %zu made-up ones of %.1f.\n",
               r.real->vocab.size, (double)real_bytes / (double)r.real->vocab.size, made_up,
               (double)(r.extended->vocab.text.size - real_bytes) / (double)qw_max(made_up, 1));
        printf("Indexing them takes %.0f ms, once. A decode step takes %.1f ms.\n\n"
               "| reply | sampling | free, us | masked, us | added to a step | whole rows "
               "|\n|-|-|-|-|-|-|\n",
               index_seconds * 1e3, r.step_seconds * 1e3);
        st = report(&r, false, err);
    }
    if (st == QW_OK) st = report(&r, true, err);
    qw_json_free(r.schema);
    free(r.noise);
    free(r.logits);
    qw_token_index_free(r.index);
    qw_tokenizer_free(r.extended);
    qw_tokenizer_free(r.real);
    return st;
}

int main(int argc, char **argv) {
    const char *vocabulary = NULL;
    return qw_tool_main(USAGE, FLAGS, (void *)&vocabulary, measure, argv);
}
