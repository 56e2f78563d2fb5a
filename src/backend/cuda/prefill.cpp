/* A prefill pass through the layers. The products take the tokens of all its spans together.
 * Attention and DeltaNet take one span at a time. */
#include "backend/cuda/stream_pass.h"

namespace qw {
namespace {

Launch launch_of(const Gpu &gpu) {
    return {&gpu.device, gpu.stream, Phase::PREFILL, false};
}

struct Pass {
    const Gpu &gpu;
    const Buffers &b;
    const qw_shape &shape;
    Launch launch;
    int tokens;
    const PrefillPass *spans, *joined;
    ExpertStream expert_stream = {};
    mutable StreamPass streams = {gpu, launch, tokens, spans};

    /* Copies floats of a span's memory to its snapshot, if it has one. */
    void snapshot(const Cursor &span, size_t offset, size_t floats) const {
        if (float *to = spans->snapshots[&span - spans->spans])
            cudaMemcpyAsync(to + offset, span.memory + offset, floats * sizeof(float),
                            cudaMemcpyDeviceToDevice, gpu.stream);
    }

    const qw_image_span &image_of(const Cursor &span) const {
        return spans->images[&span - spans->spans];
    }

    /* Copies the embeddings of a span that lies in an image. Returns `to`, or NULL for text. */
    const float *upload_image(const Cursor &span, float *to) const {
        if (!image_of(span).embeddings) return nullptr;
        cudaMemcpyAsync(to, image_of(span).embeddings,
                        size_t(span.tokens) * shape.hidden * sizeof(float), cudaMemcpyHostToDevice,
                        gpu.stream);
        return to;
    }

    const qw_half *projected_from(size_t token) const {
        return static_cast<const qw_half *>(b.projected) + token * size_t(gpu.columns.projected);
    }

    /* With no heads, it only appends the keys and values. */
    void attend(const Attention &whole, const qw_attention_weights &w, size_t index) const {
        if (shape.index_budget) return streams.attend_prefill(whole, w, index, *joined);
        for_spans(*joined, [&](const Cursor &span, const Cursor *, size_t first) {
            Attention a =
                attention_of_span(gpu, whole, *joined, size_t(&span - joined->spans), first);
            if (!a.heads) return launch_placing(launch, a);
            launch_attention(launch, a,
                             plan_attention(gpu.device, Phase::PREFILL, shape, &span, 1));
        });
    }

    void recur(const DeltaNet &whole) const {
        for_spans(*spans, [&](const Cursor &span, const Cursor *on_device, size_t first) {
            DeltaNet d = whole;
            d.by_span = on_device;
            d.tokens = span.tokens;
            d.projected = projected_from(first);
            d.out += first * shape.value_heads * QW_DELTA_DIM;
            launch_delta_prefill(launch, d);
            snapshot(span, d.state, shape.value_heads * QW_DELTA_DIM * QW_DELTA_DIM);
            snapshot(span, d.history, RING_SLOTS * qw_shape_conv_channels(&shape));
        });
    }

    void join_mtp() const {
        for_spans(*spans, [&](const Cursor &span, const Cursor *on_device, size_t first) {
            Join j = join_of(gpu, b.tokens + first, span.tokens, false);
            j.by_token = on_device;
            j.entry.stream.residual += first * shape.hidden;
            j.out += first * 2 * shape.hidden;
            j.embeddings = upload_image(span, b.embeddings);
            launch_join(launch, j);
            snapshot(span, j.outputs, RING_SLOTS * shape.hidden);
        });
    }

    Gemm product(const qw_matrix &m, const qw_half *input, Output output, void *out,
                 size_t stride) const {
        return {.first = tiles_of(m),
                .input = input,
                .rows = tokens,
                .output = output,
                .out = out,
                .out_stride = int(stride),
                .scale = 1};
    }

    static Gemm paired(Gemm g, const qw_matrix &second) {
        g.second = tiles_of(second);
        return g;
    }

    Gemm projection(const qw_matrix &m, int col) const {
        return product(m, b.input, Output::HALVES, static_cast<qw_half *>(b.projected) + col,
                       size_t(gpu.columns.projected));
    }

    Gemm projection_back(const qw_matrix &m) const {
        Gemm g = product(m, b.mixed, Output::HALVES, b.update, shape.hidden);
        g.scale = HEADROOM;
        return g;
    }

    /* Fills the residual with the tokens' and images' embeddings. */
    void embed() const {
        launch_embedding(launch, {.embedding = tiles_of(gpu.weights->embedding),
                                  .tokens = b.tokens,
                                  .count = tokens,
                                  .stream = stream_of(gpu, nullptr)});
        for_spans(*spans, [&](const Cursor &span, const Cursor *, size_t first) {
            upload_image(span, b.residual + first * shape.hidden);
        });
    }

    /* Also makes the next block's input. */
    void update(const qw_half *by, const qw_half *experts, const float *norm,
                const qw_stream_gate &gate) const {
        Update u = {stream_of(gpu, norm), tokens, by, experts, b.routing};
        shape.stream_rank ? streams.begin_block(norm, gate, u) : launch_update(launch, u);
    }

    void attention(const qw_attention_weights &w, size_t index) const {
        launch_gemms(launch,
                     {projection(w.query, 0), paired(projection(w.key, gpu.columns.key), w.value)});
        attend(attention_of(gpu, w, index, tokens), w, index);
        launch_gemm(launch, projection_back(w.out));
    }

    /* The part of attention that later tokens need. */
    void append_rows(const qw_attention_weights &w, Attention a, size_t index) const {
        launch_gemm(launch, paired(projection(w.key, 0), w.value));
        a.heads = 0;
        attend(a, w, index);
    }

    template <class T> void move_row(T *rows, size_t width, size_t to, size_t from) const {
        if (to != from)
            cudaMemcpyAsync(rows + to * width, rows + from * width, width * sizeof *rows,
                            cudaMemcpyDeviceToDevice, gpu.stream);
    }

    /* Between two layers: drops all tokens but the `ends`, which move to the first rows. */
    void narrow(const PrefillViews &views) {
        for (size_t i = 0; i < views.ends.count; i++) {
            size_t from = views.end_rows[i];
            move_row(b.input, shape.hidden, i, from);
            move_row(b.residual, shape.hidden, i, from);
            if (!shape.stream_rank) continue;
            move_row(b.streams.values, qw_shape_residual_width(&shape), i, from);
            move_row(b.streams.shares, QW_STREAMS, i, from);
        }
        spans = joined = &views.ends;
        tokens = views.ends.tokens;
        streams.narrow_to(views.ends);
    }

    void delta_net(const qw_delta_weights &w, size_t index) const {
        launch_gemms(launch, {projection(w.qkv, 0), projection(w.z, gpu.columns.z),
                              paired(projection(w.a, gpu.columns.a), w.b)});
        recur(delta_net_of(gpu, w, index, tokens));
        launch_gemm(launch, projection_back(w.out));
    }

    /* `expand` and `contract` are the shared expert's. */
    void mixture(const qw_layer &layer, const Gemm &expand, const Gemm &contract) const {
        const qw_expert_weights &w = layer.experts;
        Routing r = b.routing;
        r.tokens = tokens;
        launch_gemms(launch, {expand, paired(product(w.router, b.input, Output::FLOATS, b.scores,
                                                     size_t(r.router.stride)),
                                             w.shared_gate)});
        launch_routing(launch, r);
        int rows = tokens * r.router.active;
        ExpertTiles experts = fetch_experts(gpu, launch, layer, expert_stream.is_on() ? 0 : tokens);
        expert_stream.await(EXPANDING);
        launch_gemm(launch, {.first = experts.gate,
                             .second = experts.up,
                             .input = b.input,
                             .rows = rows,
                             .output = Output::SWIGLU,
                             .out = b.expert_hidden,
                             .out_stride = int(shape.expert_ffn),
                             .runs = r.runs,
                             .run_count = r.run_count,
                             .gather = r.gather});
        expert_stream.release(EXPANDING, layer);
        expert_stream.await(CONTRACTING);
        launch_gemms(launch, {{.first = experts.down,
                               .input = b.expert_hidden,
                               .rows = rows,
                               .output = Output::HALVES,
                               .out = b.expert_updates,
                               .out_stride = int(shape.hidden),
                               .scale = HEADROOM,
                               .runs = r.runs,
                               .run_count = r.run_count},
                              contract});
        expert_stream.release(CONTRACTING, layer);
    }

    void dense(const qw_layer &layer, Gemm expand, Gemm contract) const {
        ExpertTiles ffn = fetch_experts(gpu, launch, layer, tokens);
        expand.first = ffn.gate;
        expand.second = ffn.up;
        contract.first = ffn.down;
        expert_stream.await(EXPANDING);
        launch_gemm(launch, expand);
        expert_stream.release(EXPANDING, layer);
        expert_stream.await(CONTRACTING);
        launch_gemm(launch, contract);
        expert_stream.release(CONTRACTING, layer);
    }

    void feed_forward(const qw_layer &layer, const float *next_norm,
                      const qw_stream_gate &next_gate) const {
        update(b.update, nullptr, layer.ffn_norm, layer.ffn_gate);
        Gemm expand =
            paired(product(layer.gate, b.input, Output::SWIGLU, b.mixed, shape.ffn), layer.up);
        Gemm contract = projection_back(layer.down);
        shape.experts ? mixture(layer, expand, contract) : dense(layer, expand, contract);
        update(b.update, shape.experts ? b.expert_updates : nullptr, next_norm, next_gate);
    }
};

} // namespace

/* The last layer's rows of KV need only its input. The rest of it serves only the output. */
void enqueue_prefill(const Gpu &gpu, const PrefillViews &views) {
    const qw_weights &w = *gpu.weights;
    bool has_output = views.needs_every_output || views.ends.count > 0;
    Pass pass = {gpu,          gpu.buffers,  w.shape, launch_of(gpu), views.spans.tokens,
                 &views.spans, &views.joined};
    pass.expert_stream = ExpertStream(gpu, pass.tokens, w.shape.layers - !has_output);
    pass.embed();
    pass.update(nullptr, nullptr, w.layers[0].mixer_norm, w.layers[0].mixer_gate);
    for (size_t i = 0, attended = 0; i < w.shape.layers; attended += w.shape.attends[i++]) {
        const qw_layer &layer = w.layers[i];
        bool narrows = i + 1 == w.shape.layers && !views.needs_every_output;
        if (narrows && w.shape.attends[i]) {
            pass.append_rows(layer.attention,
                             attention_of(gpu, layer.attention, attended, pass.tokens), attended);
            if (!has_output) return;
            pass.narrow(views);
        }
        if (w.shape.attends[i])
            pass.attention(layer.attention, attended);
        else
            pass.delta_net(layer.delta, i - attended);
        if (narrows && !has_output) return;
        pass.feed_forward(layer, norm_after(w, i), gate_after(w, i));
        if (narrows && !w.shape.attends[i]) pass.narrow(views);
    }
}

void enqueue_head(const Gpu &gpu, size_t first, size_t count) {
    const qw_weights &w = *gpu.weights;
    Pass pass = {gpu, gpu.buffers, w.shape, launch_of(gpu), int(count)};
    launch_gemm(pass.launch,
                pass.product(w.head, gpu.buffers.input + first * w.shape.hidden, Output::FLOATS,
                             gpu.buffers.prefill_logits, size_t(gpu.columns.logits)));
}

void enqueue_mtp_rows(const Gpu &gpu, const PrefillViews &views) {
    const qw_mtp_weights &w = gpu.weights->mtp;
    Pass pass = {gpu,          gpu.buffers,  gpu.weights->shape, launch_of(gpu), views.spans.tokens,
                 &views.spans, &views.joined};
    if (pass.shape.stream_rank) {
        pass.embed();
        pass.streams.join_mtp(false);
    } else {
        pass.join_mtp();
        launch_gemm(pass.launch, pass.projection_back(w.join));
        pass.update(gpu.buffers.update, nullptr, w.layer.mixer_norm, w.layer.mixer_gate);
    }
    pass.append_rows(w.layer.attention, mtp_attention_of(gpu, pass.tokens),
                     qw_shape_attention_layers(&pass.shape));
}

} // namespace qw
