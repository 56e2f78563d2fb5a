/* A step's way through the layers: six kernels for a DeltaNet layer with experts, eight with
 * attention. */
#include "backend/cuda/gpu.h"

namespace qw {
namespace {

/* What is fetched while experts are chosen. More delays the experts' own weights. */
constexpr size_t ROUTING_AHEAD_BYTES = 7 * QW_MIB;

struct Step {
    const Gpu &gpu;
    const Buffers &b;
    const qw_shape &shape;
    Launch launch;
    size_t tokens;
    AttentionPlan plan;

    Step(const Gpu &owner, size_t count, const AttentionPlan &attending)
        : gpu(owner), b(owner.buffers),
          shape(owner.weights->shape), launch{&owner.device, owner.stream, Path::STEP, false},
          tokens(count), plan(attending) {}

    Gemv gemv(const float *next_norm = nullptr) const {
        return {.tokens = int(tokens),
                .stream = stream_of(gpu, next_norm),
                .input = b.mixed,
                .expert_input = b.expert_hidden,
                .router = b.routing.router};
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
        /* The first product waits for the first kernel in full, so all later ones see the cursor.
         */
        launch.overlap = gpu.device.overlaps;
    }

    void project_back(const qw_matrix &m, const float *next_norm, Ahead ahead = {}) {
        Gemv g = gemv(next_norm);
        add(g, {.finish = Finish::RESIDUAL, .first = tiles_of(m)});
        g.ahead = ahead;
        run(g);
    }

    /* Attention and DeltaNet read few weights, so the matrix after them is begun meanwhile. */
    Gemv mixer_gemv(const qw_matrix &out) const {
        Gemv g = gemv();
        g.ahead = {Ahead::When::AT_END, out.data, qw_matrix_bytes(&out) / 4};
        return g;
    }

    void attention_layer(const qw_layer &layer, const Attention &a, const float *next_norm) {
        const qw_attention_weights &w = layer.attention;
        Gemv g = mixer_gemv(w.out);
        project(g, w.query, 0);
        project(g, w.key, gpu.columns.key);
        project(g, w.value, gpu.columns.value);
        run(g);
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
        launch_delta_step(launch, delta_net_of(gpu, w, index, tokens));
        finish_layer(layer, w.out, next_norm);
    }

    Ahead weights_ahead(Ahead::When when, const uint8_t *from, size_t bytes) const {
        return {when, from, qw_min(bytes, size_t(gpu.arena.base + gpu.weights->bytes - from))};
    }

    /* Until the routing is known, the memory has little to fetch for this layer. It gets the shared
     * expert, which needs no routing, and the next layer's first matrices, which follow its norm.
     */
    void finish_layer(const qw_layer &layer, const qw_matrix &out, const float *next_norm) {
        size_t early_bytes = shape.experts ? qw_round_up(qw_matrix_bytes(&out) * 3 / 8, 16) : 0;
        Ahead early = weights_ahead(Ahead::When::AT_END,
                                    reinterpret_cast<const uint8_t *>(next_norm), early_bytes);
        project_back(out, layer.ffn_norm, early);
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
        g = gemv();
        add(g, {Finish::SWIGLU, tiles_of(w.gate, shape.experts), tiles_of(w.up, shape.experts),
                true, b.expert_hidden});
        g.ahead =
            weights_ahead(Ahead::When::AT_START, early.data + early.bytes, ROUTING_AHEAD_BYTES);
        run(g);
        g = gemv(next_norm);
        add(g, {Finish::RESIDUAL, tiles_of(layer.down), tiles_of(w.down, shape.experts), true});
        run(g);
    }

    void score() {
        Gemv g = gemv();
        store(g, gpu.weights->head, b.logits, gpu.columns.logits, 0);
        run(g);
        launch_topk(launch, b.logits, int(shape.vocab), int(tokens), gpu.columns.logits,
                    gpu.mailbox->parts);
    }

    void enter_mtp(bool guesses) {
        launch_join(launch, join_of(gpu, gpu.mailbox->tokens, tokens, guesses));
        project_back(gpu.weights->mtp.join, gpu.weights->mtp.layer.mixer_norm);
    }

    void add_mtp_rows() {
        const qw_attention_weights &w = gpu.weights->mtp.layer.attention;
        enter_mtp(false);
        Gemv g = gemv();
        project(g, w.key, 0);
        project(g, w.value, gpu.columns.value - gpu.columns.key);
        run(g);
        Attention a = mtp_attention_of(gpu, tokens);
        a.heads = 0;
        launch_placing(launch, a);
    }
};

} // namespace

void enqueue_step(const Gpu &gpu, size_t tokens, const AttentionPlan &plan) {
    const qw_weights &w = *gpu.weights;
    Step step(gpu, tokens, plan);
    launch_embedding(step.launch,
                     {tiles_of(w.embedding), gpu.mailbox->tokens, int(tokens), &gpu.mailbox->cursor,
                      gpu.buffers.cursor, stream_of(gpu, w.layers[0].mixer_norm)});
    for (size_t i = 0, attended = 0; i < w.shape.layers; i++) {
        const qw_layer &layer = w.layers[i];
        if (w.shape.attends[i])
            step.attention_layer(layer, attention_of(gpu, layer.attention, attended++, tokens),
                                 norm_after(w, i));
        else
            step.delta_layer(layer, i - attended, norm_after(w, i));
    }
    step.score();
    if (w.has_mtp) step.add_mtp_rows();
}

void enqueue_guess(const Gpu &gpu, const AttentionPlan &plan) {
    const qw_mtp_weights &w = gpu.weights->mtp;
    Step step(gpu, 1, plan);
    step.enter_mtp(true);
    step.attention_layer(w.layer, mtp_attention_of(gpu, 1), w.final_norm);
    step.score();
}

} // namespace qw
