/* image_tests.h: the part of test_backend.c on spans that lie in an image. */
#pragma once
#include "sequence_tests.h"

enum { IMAGE_ROWS = 3, IMAGE_COLS = 7, IMAGE_TOKENS = IMAGE_ROWS * IMAGE_COLS, AFTER_IMAGE = 5 };
enum { BEFORE_IMAGE = 4, ROWS_WITH_IMAGE = IMAGE_TOKENS + AFTER_IMAGE };

static qw_span image_span(sequence s, const float *embeddings, size_t first, size_t end,
                          float *logits) {
    qw_span span = next_span(s, QW_PREFILL, NULL, end - first, logits + first * VOCAB);
    span.position = BEFORE_IMAGE;
    span.image = qw_image_span_from((qw_image_span){embeddings, 0, IMAGE_COLS}, first,
                                    s.backend->shape->hidden);
    return span;
}

/* Runs text, an image in spans of at most `step` tokens, and more text that is partly decoded. The
 * caller frees the logits from the image on. */
static float *run_with_image(sequence *s, model *m, size_t step) {
    qw_error err;
    float *embeddings = random_floats(IMAGE_TOKENS * m->weights->shape.hidden, 7);
    float *logits = qw_alloc((size_t)IMAGE_TOKENS * VOCAB, sizeof *logits);
    free(feed(*s, m, 0, BEFORE_IMAGE, BEFORE_IMAGE));
    CHECK_OK(s->backend->ops->reserve(s->backend, s->seq, BEFORE_IMAGE + IMAGE_TOKENS, &err));
    qw_span *spans = qw_alloc(IMAGE_TOKENS, sizeof *spans);
    size_t count = 0;
    for (size_t first = 0; first < IMAGE_TOKENS; first += step)
        spans[count++] =
            image_span(*s, embeddings, first, qw_min(first + step, IMAGE_TOKENS), logits);
    size_t per_run = s->backend->chains_spans ? count : 1;
    for (size_t i = 0; i < count; i += per_run)
        CHECK_OK(s->backend->ops->run(s->backend, spans + i, per_run, &err));
    free(spans);
    free(embeddings);
    logit_rows all = {0};
    collect(&all, logits, IMAGE_TOKENS);
    s->position_offset = (size_t)(IMAGE_COLS - IMAGE_TOKENS);
    collect(&all, feed(*s, m, 10, 13, 3), 3);
    collect(&all, decode(*s, m, 13, 10 + AFTER_IMAGE), AFTER_IMAGE - 3);
    return all.items;
}

static void images_agree_with_the_reference_however_they_are_cut(void **state) {
    for (model_kind kind = HYBRID; kind <= LLAMA; kind++) {
        model m = (kind == HYBRID ? load_with_mtp : load)(kind, QW_QUANTIZE_NONE);
        sequence pair[] = {open_sequence(&m, *state, 1), open_sequence(&m, NULL, 0)};
        if (pair[0].backend->takes_images) {
            float *want = run_with_image(&pair[1], &m, IMAGE_TOKENS);
            float *whole = run_with_image(&pair[0], &m, IMAGE_TOKENS);
            check_logits(&m, *state, whole, want, ROWS_WITH_IMAGE);
            set_length(pair[0], 0);
            pair[0].position_offset = 0;
            float *cut = run_with_image(&pair[0], &m, 5);
            check_split(&m, *state, cut, whole, ROWS_WITH_IMAGE);
            logit_rows guesses[2] = {{0}};
            if (kind == HYBRID) collect_guesses(pair, 1, guesses);
            if (kind == HYBRID)
                check_logits(&m, *state, guesses[0].items, guesses[1].items,
                             guesses[0].count / VOCAB);
            float *all[] = {want, whole, cut, guesses[0].items, guesses[1].items};
            for (size_t i = 0; i < QW_COUNT(all); i++) free(all[i]);
        }
        for (size_t i = 0; i < 2; i++) close_sequence(pair[i]);
        unload(&m);
    }
}

/* --- The vision tower --- */

/* As a share of the embeddings' root mean square. The CPU holds keys and values as binary16. */
#define TOWER_TOLERANCE 0.005
#define BF16_TOWER_TOLERANCE 0.06

/* Frees the tower. It first begins another image, which must leave no trace. */
static float *encode_twice(qw_tower *tower, qw_pixels pixels, size_t hidden) {
    qw_error err;
    size_t count = qw_grid_tokens(pixels.grid) * hidden;
    float *out = qw_alloc(count + 1, sizeof *out);
    for (size_t i = 0; i <= count; i++) out[i] = NAN;
    CHECK_OK(tower->run(tower, (qw_pixels){{1, 2}, pixels.rgb + 5}, 0, out, &err));
    for (size_t stage = 0; stage < tower->stages; stage++)
        CHECK_OK(tower->run(tower, pixels, stage, out, &err));
    CHECK(isnan(out[count]));
    tower->close(tower);
    return out;
}

/* Frees `got`. */
static void check_embeddings(float *got, const float *want, size_t count, double tolerance) {
    double squares = 0;
    for (size_t i = 0; i < count; i++) squares += (double)(want[i] * want[i]);
    for (size_t i = 0; i < count; i++)
        CHECK_NEAR(got[i], want[i], tolerance * sqrt(squares / (double)count));
    free(got);
}

static void check_cpu_tower(const model *m, const char *kernels, const qw_tower_weights *weights,
                            qw_pixels pixels, const float *want) {
    qw_error err;
    size_t count = qw_grid_tokens(pixels.grid) * weights->shape.hidden;
    for (size_t may_round = 0; may_round < 2; may_round++) {
        float *got[2];
        for (size_t pool = 0; pool < 2; pool++) {
            qw_tower *tower = NULL;
            CHECK_OK(qw_cpu_tower_open(weights, m->pools[pool], kernels, may_round, &tower, &err));
            got[pool] = encode_twice(tower, pixels, weights->shape.hidden);
        }
        CHECK(memcmp((void *)got[0], got[1], count * sizeof(float)) == 0);
        free(got[1]);
        check_embeddings(got[0], want, count, may_round ? BF16_TOWER_TOLERANCE : TOWER_TOLERANCE);
    }
}

static void check_tower(const char *kernels, qw_tower_shape shape, qw_grid grid) {
    qw_error err;
    model m = load(HYBRID, QW_QUANTIZE_NONE);
    shape.hidden = m.weights->shape.hidden;
    size_t bytes = qw_grid_tokens(grid) * QW_TOKEN_PIXELS * QW_TOKEN_PIXELS * 3;
    uint8_t *rgb = qw_alloc(bytes, 1);
    for (size_t i = 0; i < bytes; i++) rgb[i] = (uint8_t)qw_mix64(i);
    qw_pixels pixels = {grid, rgb};
    qw_tower_weights *weights = NULL;
    qw_tower *tower = NULL;
    CHECK_OK(qw_tower_weights_open(&shape, qw_random_source(5), QW_PATCH_CHANNELS_FIRST, &weights,
                                   &err));
    CHECK_OK(qw_reference_open_tower(NULL, weights, &tower, &err));
    float *want = encode_twice(tower, pixels, shape.hidden);
    qw_backend *b = open_backend(&m, kernels, 1);
    if (b->ops->open_tower) {
        CHECK_OK(b->ops->open_tower(b, weights, &tower, &err));
        check_embeddings(encode_twice(tower, pixels, shape.hidden), want,
                         qw_grid_tokens(grid) * shape.hidden,
                         is_cuda(kernels) ? 2 * TOWER_TOLERANCE : BF16_TOWER_TOLERANCE);
    } else if (!b->arena) {
        check_cpu_tower(&m, kernels, weights, pixels, want);
    }
    b->ops->close(b);
    qw_tower_weights_close(weights);
    free(want);
    free(rgb);
    unload(&m);
}

/* No size is a whole number of tiles. */
static void a_narrow_tower_agrees_with_the_reference(void **state) {
    check_tower(*state,
                (qw_tower_shape){2, 40, 2, 37, 0, 5, {0.4F, 0.5F, 0.6F}, {0.3F, 0.5F, 0.7F}},
                (qw_grid){3, 2});
}

/* The released head sizes, with keys and an FFN that span several slabs on the CPU. */
static void towers_agree_with_the_reference(void **state) {
    check_tower(*state, (qw_tower_shape){2, 144, 2, 272, 0, 48, {0.5F, 0.5F, 0.5F}, {1, 1, 1}},
                (qw_grid){9, 11});
    check_tower(*state, (qw_tower_shape){2, 320, 5, 64, 0, 7, {0.5F, 0.5F, 0.5F}, {1, 1, 1}},
                (qw_grid){1, 9});
}
