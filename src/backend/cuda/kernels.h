/* kernels.h: what the host launches. Launches are asynchronous, and their errors are left for
 * cudaGetLastError. No kernel uses float atomics, and every sum has one order.
 *
 * Each phase has kernels of its own. Prefill uses tensor-core matrix products over many tokens.
 * Decode takes a few generated tokens, of one sequence or several, through kernels that overlap. In
 * both, a token's bits do not depend on the other tokens of its pass.
 *
 * The inputs of products are binary16, and shuffled within each 64 columns so that they meet the
 * weights as those come out of a tile: see store_inputs. */
#pragma once
#include <cuda_runtime_api.h>

#include <initializer_list>

extern "C" {
#include "backend/backend.h"
}

namespace qw {

constexpr int UNIT_COLS = 64;     /* A warp unpacks 16 rows by this many columns at once. */
constexpr int PAGE_TOKENS = 1024; /* Of KV. */
constexpr int DRAFT_TOKENS = 8;   /* The most in a decode span. */
constexpr int DECODE_TOKENS = 16; /* The most in a decode pass. */
/* The convolution's inputs and the model's outputs are kept in rings, so that a draft overwrites
 * nothing that its sequence still needs. */
constexpr int RING_SLOTS = 16;
static_assert(QW_CONV_HISTORY + DRAFT_TOKENS <= RING_SLOTS);

/* Sums of the residual stream can outgrow binary16, so they are held at this share of their size.
 */
constexpr float HEADROOM = 1.0F / 16;

enum class Phase { PREFILL, DECODE };

struct Device {
    int multiprocessors;
    int shared_bytes;                   /* The most that one block can have. */
    bool warpgroups;                    /* The loaded code has Hopper's wgmma. */
    bool overlaps;                      /* It has programmatic dependent launch. */
    mutable const void *configured[64]; /* The kernels whose attributes have been set. */
};

struct Launch {
    const Device *device;
    cudaStream_t stream;
    Phase phase;
    bool overlap;
};

/* Fills in what depends on which of the compiled architectures the driver chose. */
cudaError_t probe_code(Device *device);

/* Beyond any row, and a row can still be added to it. */
constexpr int NO_WINDOW = 1 << 30;

/* A span as kernels see it. It lies in device memory, so that one graph serves any sequences. */
struct alignas(16) Cursor {
    float *memory;           /* The sequence's state, rings and pending updates. */
    qw_half *const *pages;   /* Each [row][...], with rows as backend.h lays them out. */
    int first_token, tokens; /* The span's place in the pass. */
    int index;               /* The row of KV of its first token. */
    int position;            /* That token's rotary position. */
    int unsettled;           /* Earlier tokens whose updates of the state are still pending. */
    int slot;                /* The first token's, modulo any ring's size. */
    int opening, recent;     /* As in qw_window, but with NO_WINDOW for a `recent` of 0. */
    int guessed;             /* Guesses before this one. */
    int topk_ids;            /* Only lower ids enter the top-k list. */

    /* `token` counts from the span's first, and may be negative. */
    __host__ __device__ int slot_of(int token) const {
        return (slot + token) & (RING_SLOTS - 1);
    }

    /* As qw_window_start. */
    __host__ __device__ int window_start(int at) const {
        return at >= recent ? at + 1 - recent : 0;
    }
};

/* The spans of a decode pass, indexed both ways, so that a kernel finds its own with one load. */
struct Cursors {
    Cursor by_span[DECODE_TOKENS], by_token[DECODE_TOKENS];
};

/* The cursor of a pass's token. Prefill's kernels get one span at a time, and only its cursor. */
template <Phase PHASE> __device__ const Cursor &cursor_at(const Cursor *by_token, int token) {
    return by_token[PHASE == Phase::DECODE ? token : 0];
}

using ExpertAddress = unsigned long long;

/* A qw_matrix, or each of a stack of experts, with the sizes that kernels need worked out. */
struct Tiles {
    const uint8_t *data;
    qw_coding coding;
    qw_scaling scaling;
    int tiles, units;
    int block_shift; /* log2 of the columns. */
    unsigned header_bytes, block_bytes, tile_bytes;
    const ExpertAddress
        *addresses; /* [expert], if they do not lie at `data`: see expert_cache.h. */
};

inline Tiles tiles_of(const qw_matrix &m, size_t experts = 1) {
    return {m.data,
            m.layout.coding,
            m.layout.scaling,
            int(qw_matrix_tiles(&m) / experts),
            int(m.cols / UNIT_COLS),
            __builtin_ctz(m.layout.block_cols),
            unsigned(qw_header_bytes(m.layout.scaling)),
            unsigned(qw_block_bytes(m.layout)),
            unsigned(qw_matrix_tile_bytes(&m))};
}

/* --- gemv.cu and its kernels: the products of decode --- */

/* The residual stream, and the next product's input. That is left unnormalised, because no block
 * knows the whole sum of squares: the product scales its result instead. */
struct Stream {
    float *residual;
    qw_half *input; /* residual * norm * HEADROOM */
    float *squares; /* Per 16 columns. */
    const float *norm;
    int width;
    float eps;
};

/* A row of router scores per token; the shared expert's gate follows at gate_col. */
struct Router {
    const float *scores;
    int stride, experts, active, gate_col;
};

enum class Finish {
    STORE,    /* floats = first * the stream's input */
    SWIGLU,   /* inputs = silu(first * ...) * (second * ...); if routed, once per active expert. */
    RESIDUAL, /* stream += first * input; if routed, gated, and plus the experts of `second`. */
};

struct GemvPart {
    Finish finish;
    Tiles first, second;
    bool routed;
    void *out;
    int out_stride; /* Between tokens. Only for STORE. */
};

/* Later weights, which a product fetches into the second-level cache while the memory is idle. */
struct Prefetch {
    enum class When { NEVER, AT_START, AT_END } when;
    const uint8_t *data;
    size_t bytes;
};

constexpr int GEMV_PARTS = 5;

struct Gemv {
    GemvPart parts[GEMV_PARTS];
    int count, tokens;
    Stream stream;
    const qw_half *input, *expert_input; /* For RESIDUAL. */
    Router router;
    Prefetch prefetch;
    bool starts_next_early; /* The next kernel may start before this one has waited. */
};

void launch_gemv(const Launch &launch, const Gemv &gemv);

/* --- gemm.cu: the products of prefill --- */

/* Up to gemm_tokens() consecutive rows that go to one expert. */
struct ExpertRun {
    int expert, first, count;
};

enum class Output { HALVES, FLOATS, SWIGLU };

struct Gemm {
    Tiles first, second; /* The second is optional, and no larger. Unless the output is SWIGLU, its
                          * results follow the first's tiles. */
    const qw_half *input;
    int rows;
    Output output;
    void *out;
    int out_stride;
    float scale;
    /* For experts: */
    const ExpertRun *runs;
    const int *run_count;
    const int *gather; /* The input row of each row, or NULL. */
};

inline int gemm_tokens(const Device &device) {
    return device.warpgroups ? 128 : 64;
}

/* Products that need nothing of each other. They run side by side, since those of a few tokens
 * would each leave most of the GPU idle. */
void launch_gemms(Launch launch, std::initializer_list<Gemm> gemms);

inline void launch_gemm(const Launch &launch, const Gemm &gemm) {
    launch_gemms(launch, {gemm});
}

/* --- routing.cu: a prefill's tokens, sorted by expert --- */

struct Route {
    int expert, row;
    float share;
};

struct Routing {
    Router router;
    int tokens;
    Route *routes; /* [token][active] */
    int *counts;   /* [expert]; zero before and after. */
    int *starts;   /* [expert] */
    int *gather;   /* [row] */
    ExpertRun *runs;
    int *run_count;
};

void launch_routing(const Launch &launch, const Routing &routing);

/* --- residual.cu --- */

/* How a pass begins. In decode, the tokens and cursors come straight from the host's memory. */
struct Entry {
    Tiles embedding;
    const qw_token *tokens;
    int count;
    const Cursors *from;
    Cursors *to; /* Gets a copy, unless it is NULL. */
    Stream stream;
};

/* Fills the residual, and in decode the rest of the stream too. */
void launch_embedding(const Launch &launch, const Entry &entry);

/* Makes the input of the MTP layer's first product from each token and the output before it, and
 * clears the residual. After the model's pass, the residual gives each token's output. A first
 * guess takes the output that was kept, and a later one takes it from the guess before. */
struct Join {
    Entry entry; /* Its stream's norm is the one that makes an output. */
    const Cursor *by_token;
    bool guesses;
    const float *embedding_norm, *hidden_norm;
    size_t outputs;          /* In the sequence's memory: [RING_SLOTS][width]. */
    qw_half *out;            /* [token][embedding | output] */
    const float *embeddings; /* In prefill: an image's, in place of the tokens'; or NULL. */
};

void launch_join(const Launch &launch, const Join &join);

/* residual += update, and the experts' outputs if routed; input = the normalised residual. */
struct Update {
    Stream stream;
    int tokens;
    const qw_half *update; /* At HEADROOM, or NULL. */
    const qw_half *expert_updates;
    Routing routing;
};

void launch_update(const Launch &launch, const Update &update);

/* --- attention.cu, attention_rows.cu --- */

struct Attention {
    const Cursor *by_span, *by_token;
    int tokens, heads, kv_heads, head_dim, rotary_dim;
    bool gated;
    float eps;
    const float *query_norm, *key_norm;
    const uint64_t *rope_freq; /* Per rotary pair: revolutions per position, times 2^64. */

    const void *projected; /* [token][queries | keys | values]: floats in decode, else halves. */
    int stride;
    qw_half *queries; /* [KV head][token][head][dim] */
    int row_halves, layer_offset, cell_halves;
    bool quantized; /* See kv_cell.h. */

    float *parts; /* Room for part_rows * (head_dim + 2). */
    size_t part_rows;
    qw_half *out;
    int image_first, image_cols; /* In prefill: as in qw_image_span, with 0 columns for text. */
};

/* What the launches of a pass's attention, and so a decode graph, depend on. */
struct AttentionPlan {
    int spans, segments;
    bool windowed;
};

AttentionPlan plan_attention(const Device &device, Phase phase, const qw_shape &shape,
                             const Cursor *spans, int count);

/* Normalises and rotates, and appends keys and values. With no heads, it places only those. */
void launch_placing(const Launch &launch, const Attention &attention);
/* That, and all the rest. */
void launch_attention(const Launch &launch, const Attention &attention, const AttentionPlan &plan);

/* The least part_rows that serves any position below `context`. */
size_t attention_part_rows(const Device &device, const qw_shape &shape, size_t context);

/* --- delta_prefill.cu, delta_decode.cu --- */

/* Decode does not update the state, which would hold up the next kernel. It leaves the update (a
 * key, a change of values and a decay) to the sequence's next pass, which applies it while it waits
 * for its inputs. The updates of a draft's rejected tokens are never applied. */
constexpr int PENDING_FLOATS = 2 * QW_DELTA_DIM + 4;

struct DeltaNet {
    const Cursor *by_span;
    int tokens, spans, key_heads, value_heads;
    bool cycles_key_heads, sigmoid_gate;
    float eps;
    const float *conv, *decay, *dt_bias, *norm;

    const void *projected; /* [token][channels | z | a | b]: floats in decode, else halves. */
    int stride, z_col, a_col, b_col;
    /* Offsets into the sequence's memory: */
    size_t state;   /* As backend.h lays it out. */
    size_t history; /* [RING_SLOTS][channel] */
    size_t pending; /* [value head][DRAFT_TOKENS][PENDING_FLOATS] */
    qw_half *out;

    /* Prefill's scratch. */
    qw_half *keys;   /* [token][queries | keys] */
    qw_half *values; /* [token][value head][128] */
    float *gates;    /* [token][value head][decay, beta] */
};

void launch_delta_prefill(const Launch &launch, const DeltaNet &delta);
void launch_delta_decode(const Launch &launch, const DeltaNet &delta);
/* Applies `tokens` pending updates to `heads` heads, exactly as the next decode pass would have. */
void launch_settling(const Launch &launch, float *state, const float *pending, int heads,
                     int tokens);

/* --- topk.cu --- */

constexpr int TOPK_PARTS = 256;
constexpr int TOPK_DEPTH = 4;

/* Of the ids that are equal modulo TOPK_PARTS. */
struct alignas(16) TopkPart {
    float values[TOPK_DEPTH]; /* The best, in order. */
    int ids[TOPK_DEPTH - 1];
    float top, total; /* The greatest value, listed or not, and the sum of exp(value - top). */
};

/* For `rows` rows of logits, `stride` apart. */
void launch_topk(const Launch &launch, const Cursor *by_token, const float *logits, int vocab,
                 int rows, int stride, TopkPart (*parts)[TOPK_PARTS]);

} // namespace qw
