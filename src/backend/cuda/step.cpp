/* A step's way through the layers: six kernels for a DeltaNet layer with experts, eight with
 * attention. */
#include "backend/cuda/gpu.h"

namespace qw {
namespace {

/* More delays the experts' own weights. */
constexpr size_t AHEAD_BYTES = 8 * QW_MIB;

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

    void project_back(const qw_matrix &m, const float *next_norm) {
        Gemv g = gemv(next_norm);
        add(g, {.finish = Finish::RESIDUAL, .first = tiles_of(m)});
        run(g);
    }

    void attention(const qw_layer &layer, const Attention &a) {
        const qw_attention_weights &w = layer.attention;
        Gemv g = gemv();
        project(g, w.query, 0);
        project(g, w.key, gpu.columns.key);
        project(g, w.value, gpu.columns.value);
        run(g);
        launch_attention(launch, a, plan);
        project_back(w.out, layer.ffn_norm);
    }

    void delta_net(const qw_layer &layer, size_t index) {
        const qw_delta_weights &w = layer.delta;
        Gemv g = gemv();
        project(g, w.qkv, 0);
        project(g, w.z, gpu.columns.z);
        project(g, w.a, gpu.columns.a);
        project(g, w.b, gpu.columns.b);
        run(g);
        launch_delta_step(launch, delta_net_of(gpu, w, index, tokens));
        project_back(w.out, layer.ffn_norm);
    }

    /* Until the routing is known the memory has nothing to fetch for this layer. The next layer's
     * first matrices follow its norm. */
    void look_ahead(Gemv &g, const float *next_norm) const {
        g.ahead = reinterpret_cast<const uint8_t *>(next_norm);
        g.ahead_bytes = qw_min(AHEAD_BYTES, size_t(gpu.home.base + gpu.weights->bytes - g.ahead));
    }

    /* The shared expert needs no routing, so it keeps the memory busy beside the router. */
    void feed_forward(const qw_layer &layer, const float *next_norm) {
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
        if (tokens == 1) look_ahead(g, next_norm);
        run(g);
        g = gemv(next_norm);
        add(g, {Finish::RESIDUAL, tiles_of(layer.down), tiles_of(w.down, shape.experts), true});
        run(g);
    }

    void score() {
        Gemv g = gemv();
        store(g, gpu.weights->head, b.logits, gpu.columns.logits, 0);
        run(g);
        launch_shortlist(launch, b.logits, int(shape.vocab), int(tokens), gpu.columns.logits,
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
            step.attention(layer, attention_of(gpu, layer.attention, attended++, tokens));
        else
            step.delta_net(layer, i - attended);
        step.feed_forward(layer, norm_after(w, i));
    }
    step.score();
    if (w.has_mtp) step.add_mtp_rows();
}

void enqueue_guess(const Gpu &gpu, const AttentionPlan &plan) {
    const qw_mtp_weights &w = gpu.weights->mtp;
    Step step(gpu, 1, plan);
    step.enter_mtp(true);
    step.attention(w.layer, mtp_attention_of(gpu, 1));
    step.feed_forward(w.layer, w.final_norm);
    step.score();
}

} // namespace qw
