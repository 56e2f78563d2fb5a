/* placement.h: decides what `--backend auto` and `--quantize auto` mean for a model. */
#pragma once
#include "runtime/engine_setup.h"

/* Fails if the configured back end was left out of this build. */
QW_MUST_USE qw_status qw_check_backend_is_built(const qw_runtime_config *config, qw_error *err);

/* Plans the model on one back end, and logs nothing. `--quantize auto` is 8 bits, or 4 if 8 leave
 * no room for QW_LONG_CONTEXT tokens or a shorter configured context. If an NVIDIA GPU still has no
 * room for the configured context, or by default that long one, the experts go to the host. A dense
 * model puts just enough of its FFNs there, by default for half that context. */
QW_MUST_USE qw_status qw_fit_to_backend(qw_engine_setup *setup, size_t backend, qw_fit *fit,
                                        qw_error *err);

/* Plans the model on the configured back end. `auto` is the GPU, or the CPU with a notice. */
QW_MUST_USE qw_status qw_choose_placement(qw_engine_setup *setup, qw_fit *fit, qw_error *err);
