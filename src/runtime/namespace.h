/* namespace.h: a digest of everything that determines a token's KV and recurrent state. A
 * checkpoint is only restored under the namespace that it was written in. */
#pragma once
#include "model/weights.h"
#include "text/tokenizer.h"

/* `tensors` is the digest of the source that the weights were loaded from. */
qw_digest qw_namespace_of(const qw_weights *weights, qw_digest tensors,
                          const qw_tokenizer *tokenizer, unsigned kv_bits, size_t window);
