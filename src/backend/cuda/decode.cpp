/* A decode pass through the layers: six kernels for a DeltaNet layer with experts, eight with
 * attention. */
#include "backend/cuda/stream_pass.h"

namespace qw {
namespace {

/* What is fetched while experts are chosen. More delays the experts' own weights. */
constexpr size_t ROUTING_PREFETCH_BYTES = 7 * QW_MIB;

struct Pass {
    const Gpu &gpu;
    const Buffers &b;
    const qw_shape &shape;
    Launch launch;
    int tokens;
    AttentionPlan plan;
    StreamPass streams;

    Pass(const Gpu &owner, const DecodeShape &pass)
        : gpu(owner), b(owner.buffers),
          shape(owner.weights->shape), launch{&owner.device, owner.stream, Phase::DECODE, false},
          tokens(pass.tokens), plan(pass.attention), streams(owner, launch, pass.tokens, nullptr) {}

    /* A gate makes the next input, and does not wait for the product's to be stored. */
    Stream stream_for(const float *next_norm) const {
        if (shape.stream_rank && !next_norm) return normalized_stream(gpu, b.input);
        Stream stream = stream_of(gpu, next_norm);
        if (shape.stream_rank) stream.input = b.update;
        return stream;
    }

    /* With a norm it adds to the residual, and without one it takes a block's input. */
    Gemv gemv(const float *next_norm = nullptr) const {
        return {.tokens = tokens,
                .stream = stream_for(next_norm),
                .input = b.mixed,
                .expert_input = b.expert_hidden,
                .router = b.routing.router,
                .starts_next_early = shape.stream_rank && next_norm};
    }

    static void add(Gemv &g, const GemvPart &part) {
        g.parts[g.count++] = part;
    }

    static void store(Gemv &g, const qw_matrix &m, void *rows, int stride, int col) {
        add(g, {.finish = Finish::STORE,
                .first = tiles_of(m),
                .out = static_cast<float *>(rows) + col,
                .out_stride = stride});
    }

    void project(Gemv &g, const qw_matrix &m, int col) const {
        store(g, m, b.projected, gpu.columns.projected, col);
    }

    void run(const Gemv &g) {
        launch_gemv(launch, g);
        /* The first product waits for the first kernel in full, so all later ones see the cursors.
         */
        launch.overlap = gpu.device.overlaps;
    }

    /* Without streams, the last product has made the input. */
    void begin_block(const float *norm, const qw_stream_gate &gate) {
        if (shape.stream_rank) streams.begin_block(norm, gate);
    }

    void project_back(const qw_matrix &m, const float *next_norm, Prefetch prefetch = {}) {
        Gemv g = gemv(next_norm);
        add(g, {.finish = Finish::RESIDUAL, .first = tiles_of(m)});
        g.prefetch = prefetch;
        run(g);
    }

    /* Attention and DeltaNet read few weights, so the matrix after them is begun meanwhile. */
    Gemv mixer_gemv(const qw_matrix &out) const {
        Gemv g = gemv();
        g.prefetch = {Prefetch::When::AT_END, out.data, qw_matrix_bytes(&out) / 4};
        return g;
    }

    /* Unquantised rows get a kernel of their own. With no more warps than the others, they would
     * hold `shared` up. */
    void project_index(Gemv &shared, const qw_attention_weights &w) {
        Gemv own = gemv();
        bool is_wide = qw_matrix_tile_bytes(&w.index_query) > 2 * qw_matrix_tile_bytes(&w.query);
        Gemv &g = is_wide ? own : shared;
        store(g, w.index_key, b.streams.products, INDEX_STRIDE, 0);
        store(g, w.index_query, b.streams.products, INDEX_STRIDE, QW_INDEX_DIM);
        if (is_wide) run(own);
    }

    void attention_layer(const qw_layer &layer, const Attention &a, size_t index,
                         const float *next_norm) {
        const qw_attention_weights &w = layer.attention;
        Gemv g = mixer_gemv(w.out);
        if (shape.index_budget) project_index(g, w);
        project(g, w.query, 0);
        project(g, w.key, gpu.columns.key);
        project(g, w.value, gpu.columns.value);
        run(g);
        if (shape.index_budget)
            streams.attend_decode(a, w, index);
        else
            launch_attention(launch, a, plan);
        finish_layer(layer, w.out, next_norm);
    }

    void delta_layer(const qw_layer &layer, size_t index, const float *next_norm) {
        const qw_delta_weights &w = layer.delta;
        Gemv g = mixer_gemv(w.out);
        project(g, w.qkv, 0);
        project(g, w.z, gpu.columns.z);
        project(g, w.a, gpu.columns.a);
        project(g, w.b, gpu.columns.b);
        run(g);
        DeltaNet d = delta_net_of(gpu, w, index, tokens);
        d.spans = plan.spans;
        launch_delta_decode(launch, d);
        finish_layer(layer, w.out, next_norm);
    }

    Prefetch later_weights(Prefetch::When when, const uint8_t *from, size_t bytes) const {
        const uint8_t *end = gpu.arena.base + qw_weights_arena_bytes(gpu.weights);
        return {when, from, qw_min(bytes, size_t(end - from))};
    }

    /* A dense FFN; or the experts, once the router and the shared one's first product have run. */
    void share_with_cpu(const qw_layer &layer, const float *next_norm) {
        const Offload &o = gpu.offload;
        Handoff handoff = handoff_of(gpu, layer, tokens);
        if (shape.experts) {
            TwinExperts experts = o.experts;
            experts.tiles = fetch_experts(gpu, launch, layer, tokens);
            launch_twin_experts(launch, handoff, experts);
            Gemv g = {.tokens = tokens, .stream = normalized_stream(gpu, b.mixed)};
            store(g, layer.down, o.shared_output, int(shape.hidden), 0);
            run(g);
        } else {
            launch_dense_request(launch, handoff);
        }
        launch_combination(launch, {handoff, stream_for(next_norm), o.experts.outputs,
                                    o.shared_output, b.routing.router});
    }

    /* Until the routing is known, the memory has little to fetch for this layer. It gets the shared
     * expert, which needs no routing, and the next layer's first matrices, which follow its norm.
     * A gate's norm and first matrix, which lie together too, are needed sooner than those. */
    void finish_layer(const qw_layer &layer, const qw_matrix &out, const float *next_norm) {
        auto *next = reinterpret_cast<const uint8_t *>(next_norm);
        if (shape.stream_rank) {
            auto *gate = reinterpret_cast<const uint8_t *>(layer.ffn_norm);
            project_back(out, layer.ffn_norm,
                         {Prefetch::When::AT_START, gate, size_t(layer.ffn_gate.up.data - gate)});
            streams.begin_block(layer.ffn_norm, layer.ffn_gate);
        } else {
            size_t bytes = shape.experts ? qw_round_up(qw_matrix_bytes(&out) * 3 / 8, 16) : 0;
            Prefetch early = later_weights(Prefetch::When::AT_END, next, bytes);
            project_back(out, layer.ffn_norm, early);
            next += early.bytes;
        }
        feed_forward(layer, next_norm,
                     later_weights(Prefetch::When::AT_START, next, ROUTING_PREFETCH_BYTES));
    }

    void feed_forward(const qw_layer &layer, const float *next_norm, Prefetch while_routing) {
        bool with_cpu =
            gpu.offload.kernels && index_of(*gpu.weights, layer) < gpu.weights->host_layers;
        if (with_cpu)
            launch_handoff_input(launch, handoff_of(gpu, layer, tokens), gemv().stream,
                                 int(shape.hidden), gpu.offload.experts.inputs);
        if (with_cpu && !shape.experts) return share_with_cpu(layer, next_norm);
        const qw_expert_weights &w = layer.experts;
        Gemv g = gemv();
        add(g, {.finish = Finish::SWIGLU,
                .first = tiles_of(layer.gate),
                .second = tiles_of(layer.up),
                .out = b.mixed});
        if (!shape.experts) {
            run(g);
            return project_back(layer.down, next_norm);
        }
        store(g, w.router, b.scores, gpu.columns.scores, 0);
        store(g, w.shared_gate, b.scores, gpu.columns.scores, gpu.columns.gate);
        run(g);
        if (with_cpu) return share_with_cpu(layer, next_norm);
        ExpertTiles experts = fetch_experts(gpu, launch, layer, tokens);
        g = gemv();
        add(g, {Finish::SWIGLU, experts.gate, experts.up, true, b.expert_hidden});
        g.prefetch = while_routing;
        run(g);
        g = gemv(next_norm);
        add(g, {Finish::RESIDUAL, tiles_of(layer.down), experts.down, true});
        run(g);
    }

    void score() {
        Gemv g = gemv();
        store(g, gpu.weights->head, b.decode_logits, gpu.columns.logits, 0);
        run(g);
        launch_topk(launch, b.cursors->by_token, b.decode_logits, int(shape.vocab), tokens,
                    gpu.columns.logits, gpu.mailbox->parts);
    }

    void enter_mtp(bool guesses) {
        Join join = join_of(gpu, gpu.mailbox->tokens, tokens, guesses);
        if (shape.stream_rank) {
            /* That kernel does not wait for the one before by itself. */
            launch_embedding({launch.device, launch.stream, launch.phase, false}, join.entry);
            return streams.join_mtp(guesses);
        }
        launch_join(launch, join);
        project_back(gpu.weights->mtp.join, gpu.weights->mtp.layer.mixer_norm);
    }

    void add_mtp_rows() {
        const qw_attention_weights &w = gpu.weights->mtp.layer.attention;
        enter_mtp(false);
        Gemv g = gemv();
        project(g, w.key, 0);
        project(g, w.value, gpu.columns.value - gpu.columns.key);
        if (shape.index_budget) store(g, w.index_key, b.streams.products, INDEX_STRIDE, 0);
        run(g);
        Attention a = mtp_attention_of(gpu, tokens);
        a.heads = 0;
        if (shape.index_budget)
            streams.attend_decode(a, w, qw_shape_attention_layers(&shape));
        else
            launch_placing(launch, a);
    }
};

void enqueue_model(Pass &pass) {
    const Gpu &gpu = pass.gpu;
    const qw_weights &w = *gpu.weights;
    launch_embedding(pass.launch, {tiles_of(w.embedding), gpu.mailbox->tokens, pass.tokens,
                                   &gpu.mailbox->cursors, gpu.buffers.cursors,
                                   stream_of(gpu, w.layers[0].mixer_norm)});
    for (size_t i = 0, attended = 0; i < w.shape.layers; i++) {
        const qw_layer &layer = w.layers[i];
        pass.begin_block(layer.mixer_norm, layer.mixer_gate);
        if (w.shape.attends[i])
            pass.attention_layer(layer, attention_of(gpu, layer.attention, attended, pass.tokens),
                                 attended, norm_after(w, i));
        else
            pass.delta_layer(layer, i - attended, norm_after(w, i));
        attended += w.shape.attends[i];
    }
    pass.begin_block(w.final_norm, w.final_gate);
    pass.score();
    if (w.has_mtp) pass.add_mtp_rows();
}

void enqueue_guess(Pass &pass) {
    const qw_mtp_weights &w = pass.gpu.weights->mtp;
    pass.enter_mtp(true);
    pass.attention_layer(w.layer, mtp_attention_of(pass.gpu, pass.tokens),
                         qw_shape_attention_layers(&pass.shape), w.final_norm);
    pass.begin_block(w.final_norm, w.final_gate);
    pass.score();
}

} // namespace

void enqueue_decode(const Gpu &gpu, const DecodeShape &shape) {
    Pass pass(gpu, shape);
    shape.guesses ? enqueue_guess(pass) : enqueue_model(pass);
}

} // namespace qw
