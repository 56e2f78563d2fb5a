/* reference_model.h: the forward pass of the reference back end. */
#pragma once
#include "backend/backend.h"

typedef struct {
    qw_seq base;
    void *planes[QW_MAX_PLANES]; /* By qw_plane_id. That of the tokens is always there. */
} qw_reference_seq;

/* Runs token `t` of the span. `logits` may be NULL. */
QW_MUST_USE qw_status qw_reference_append(const qw_weights *w, const qw_span *span, size_t t,
                                          float *logits, qw_error *err);
void qw_reference_guess(const qw_weights *w, const qw_guess *g);
