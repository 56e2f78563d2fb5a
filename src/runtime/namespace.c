#include "runtime/namespace.h"

/* Existing stores are found by the hash of this text, which docs/store.md specifies. A new part
 * must therefore be absent by default. */
qw_digest qw_namespace_of(const qw_weights *weights, qw_digest tensors,
                          const qw_tokenizer *tokenizer, unsigned kv_bits, size_t window) {
    const qw_shape *s = &weights->shape;
    qw_buf text = {0};
    qw_buf_printf(&text, "qwarm store 1; tensors %s", qw_digest_hex(tensors).text);
    qw_buf_printf(&text,
                  "; tokenizer %s; quantize %s; kv %u; family %d; sizes %zu %zu %zu; heads %zu %zu "
                  "%zu %zu %zu %zu",
                  qw_digest_hex(qw_tokenizer_digest(tokenizer)).text,
                  qw_quantize_name(weights->quantize), kv_bits, (int)s->family, s->hidden, s->ffn,
                  s->vocab, s->heads, s->kv_heads, s->head_dim, s->rotary_dim, s->key_heads,
                  s->value_heads);
    qw_buf_printf(&text, "; eps %08x; theta %08x; layers ", qw_float_bits(s->norm_eps),
                  qw_float_bits(s->rope_theta));
    for (size_t i = 0; i < s->layers; i++) qw_buf_putc(&text, s->attends[i] ? 'a' : 'd');
    if (s->experts)
        qw_buf_printf(&text, "; experts %zu %zu %zu", s->experts, s->active_experts, s->expert_ffn);
    if (s->cycles_key_heads) qw_buf_printf(&text, "; key heads cycle");
    if (s->yarn.factor > 0)
        qw_buf_printf(&text, "; yarn %08x %08x %08x %08x", qw_float_bits(s->yarn.factor),
                      qw_float_bits(s->ramp_start), qw_float_bits(s->ramp_end),
                      qw_float_bits(s->yarn.gain));
    if (s->stream_rank)
        qw_buf_printf(&text, "; streams %zu; indexer %zu; %s gate", s->stream_rank, s->index_budget,
                      s->sigmoid_output_gate ? "sigmoid" : "silu");
    const qw_table *table = weights->table;
    if (table)
        qw_buf_printf(&text, "; table %s %s %zu %zu %d %d", qw_digest_hex(table->digest).text,
                      qw_digest_hex(qw_sha256(&table->hash, sizeof table->hash)).text, table->width,
                      s->ngram.layer, s->ngram.end_token, s->ngram.image_token);
    if (s->quantized_kv) qw_buf_printf(&text, "; live kv 8");
    if (window) qw_buf_printf(&text, "; window %zu", window);
    qw_digest digest = qw_sha256(text.data, text.size);
    qw_buf_free(&text);
    return digest;
}
