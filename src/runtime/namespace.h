/* namespace.h: the digest of everything that decides which bytes a token leaves in KV and state.
 * Checkpoints are only shared within one. */
#pragma once
#include "model/weights.h"
#include "text/tokenizer.h"

/* `tensors` is the digest of the source that the weights were loaded from. */
qw_digest qw_namespace_of(const qw_weights *weights, qw_digest tensors,
                          const qw_tokenizer *tokenizer, unsigned kv_bits, size_t window);
