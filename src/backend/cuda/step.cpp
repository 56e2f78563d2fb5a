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

    Gemv gemv(const float *next_norm = nullptr) const {
        return {.stream = stream_of(gpu, next_norm),
                .input = b.mixed,
                .expert_input = b.expert_hidden,
                .router = b.routing.router};
    }

    static void add(Gemv &g, const GemvPart &part) {
        g.parts[g.count++] = part;
    }

    static void store(Gemv &g, const qw_matrix &m, void *row, int col) {
        add(g, {.finish = Finish::STORE,
                .first = tiles_of(m),
                .out = static_cast<float *>(row) + col});
    }

    void run(const Gemv &g) {
        launch_gemv(launch, g);
        /* The first product waits for the embedding in full, so every later kernel sees the cursor.
         */
        launch.overlap = gpu.device.overlaps;
    }

    void project_back(const qw_matrix &m, const float *next_norm) {
        Gemv g = gemv(next_norm);
        add(g, {.finish = Finish::RESIDUAL, .first = tiles_of(m)});
        run(g);
    }

    void attention(const qw_layer &layer, size_t index) {
        const qw_attention_weights &w = layer.attention;
        Gemv g = gemv();
        store(g, w.query, b.projected, 0);
        store(g, w.key, b.projected, gpu.columns.key);
        store(g, w.value, b.projected, gpu.columns.value);
        run(g);
        launch_attention(launch, attention_of(gpu, w, index, 1), 0);
        project_back(w.out, layer.ffn_norm);
    }

    void delta_net(const qw_layer &layer, size_t index) {
        const qw_delta_weights &w = layer.delta;
        Gemv g = gemv();
        store(g, w.qkv, b.projected, 0);
        store(g, w.z, b.projected, gpu.columns.z);
        store(g, w.a, b.projected, gpu.columns.a);
        store(g, w.b, b.projected, gpu.columns.b);
        run(g);
        launch_delta_step(launch, delta_net_of(gpu, w, index, 1));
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
        store(g, w.router, b.scores, 0);
        store(g, w.shared_gate, b.scores, gpu.columns.gate);
        run(g);
        g = gemv();
        add(g, {Finish::SWIGLU, tiles_of(w.gate, shape.experts), tiles_of(w.up, shape.experts),
                true, b.expert_hidden});
        look_ahead(g, next_norm);
        run(g);
        g = gemv(next_norm);
        add(g, {Finish::RESIDUAL, tiles_of(layer.down), tiles_of(w.down, shape.experts), true});
        run(g);
    }
};

} // namespace

void enqueue_step(const Gpu &gpu) {
    const qw_weights &w = *gpu.weights;
    const Buffers &b = gpu.buffers;
    Step step = {gpu, b, w.shape, {&gpu.device, gpu.stream, Path::STEP, false}};
    launch_embed_step(step.launch, tiles_of(w.embedding), &gpu.mailbox->cursor, b.cursor,
                      stream_of(gpu, w.layers[0].mixer_norm));
    for (size_t i = 0, attended = 0; i < w.shape.layers; i++) {
        if (w.shape.attends[i])
            step.attention(w.layers[i], attended++);
        else
            step.delta_net(w.layers[i], i - attended);
        step.feed_forward(w.layers[i], norm_after(w, i));
    }
    Gemv head = step.gemv();
    Step::store(head, w.head, b.logits, 0);
    step.run(head);
    launch_shortlist(step.launch, b.logits, int(w.shape.vocab), gpu.mailbox->parts);
}

} // namespace qw
