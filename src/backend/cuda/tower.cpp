/* The vision tower: its weights as binary16 tiles, and an image's way through the kernels. */
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/gpu.h"
#include "backend/cuda/tower_kernels.h"

extern "C" {
#include "model/quantize.h"
}

namespace qw {
namespace {

struct Layer {
    qw_matrix matrix; /* Its columns are padded with zeros to whole units. */
    uint8_t *weight;  /* The matrix's tiles; or floats, for a norm and for the positions. */
    size_t weight_bytes;
    float *bias; /* Padded likewise. */
};

struct Tower {
    qw_tower base;
    Gpu *gpu;
    qw_tower_shape shape;
    Layer *layers;
    void *weights;

    /* Of the image that is being encoded, all in `scratch`. */
    void *scratch;
    size_t scratch_bytes;
    qw_grid grid;
    uint8_t *rgb;
    float *residual, *embeddings;
    qw_half *inputs, *update, *projected, *placed;
};

size_t padded(size_t cols) {
    return qw_round_up(cols, UNIT_COLS);
}

size_t lay_out_image(Tower &t, void *block) {
    const qw_tower_shape &s = t.shape;
    size_t tokens = qw_grid_tokens(t.grid);
    size_t patches = tokens * QW_TOKEN_PATCHES;
    Carver c = {static_cast<char *>(block), 0};
    c.carve(t.rgb, patches * QW_PATCH_VALUES);
    c.carve(t.residual, patches * s.width);
    c.carve(t.embeddings, tokens * s.hidden);
    c.carve(t.inputs, patches * qw_max(padded(s.width), QW_PATCH_VALUES));
    c.carve(t.update, qw_max(patches * padded(s.width), tokens * padded(s.hidden)));
    c.carve(t.projected, patches * padded(qw_max(3 * s.width, s.ffn)));
    c.carve(t.placed, 3 * patches * s.heads * QW_MAX_TOWER_HEAD_DIM);
    return c.used;
}

/* Enqueues the work of one block. */
struct Stage {
    const Tower &t;
    Launch launch;
    size_t block;
    int patches;

    const Layer &layer(qw_tower_part part, size_t of_block) const {
        return t.layers[qw_tower_layer_index(&t.shape, part, of_block)];
    }

    /* Returns the stride of the results. */
    int multiply(const Layer &l, const qw_half *inputs, int rows, qw_half *out, float scale) const {
        int stride = int(padded(l.matrix.rows));
        launch_gemm(launch, {.first = tiles_of(l.matrix),
                             .input = inputs,
                             .rows = rows,
                             .output = Output::HALVES,
                             .out = out,
                             .out_stride = stride,
                             .scale = scale});
        return stride;
    }

    /* Multiplies, and describes how to add the results to the residual. */
    TowerUpdate contract(qw_tower_part part, const qw_half *inputs, int rows) const {
        const Layer &l = layer(part, block);
        return {.residual = t.residual,
                .rows = rows,
                .width = int(l.matrix.rows),
                .accumulates = true,
                .update = t.update,
                .update_stride = multiply(l, inputs, rows, t.update, HEADROOM),
                .bias = l.bias};
    }

    void update_and_normalize(TowerUpdate u, qw_tower_part part, size_t of_block) const {
        const Layer &norm = layer(part, of_block);
        u.norm = reinterpret_cast<const float *>(norm.weight);
        u.norm_bias = norm.bias;
        u.inputs = t.inputs;
        u.joined = part == QW_TOWER_MERGER_NORM ? QW_TOKEN_PATCHES : 1;
        u.input_stride = int(padded(size_t(u.joined) * t.shape.width));
        launch_tower_update(launch, u);
    }

    void expand(qw_tower_part part, int rows) const {
        const Layer &l = layer(part, block);
        int stride = multiply(l, t.inputs, rows, t.projected, 1);
        launch_gelu(launch, {t.projected, rows, int(qw_round_up(l.matrix.rows, QW_TILE_ROWS)),
                             stride, l.bias, part == QW_TOWER_MERGER_UP});
    }

    void embed() const {
        launch_patches(launch, t.shape, {t.grid, t.rgb}, t.inputs);
        TowerUpdate u = contract(QW_TOWER_PATCHES, t.inputs, patches);
        u.accumulates = false;
        u.table = reinterpret_cast<const float *>(layer(QW_TOWER_POSITIONS, 0).weight);
        u.table_side = t.shape.table_side;
        u.grid = t.grid;
        update_and_normalize(u, QW_TOWER_ATTENTION_NORM, 0);
    }

    void attend() const {
        const Layer &qkv = layer(QW_TOWER_QKV, block);
        TowerAttention a = {.grid = t.grid,
                            .patches = patches,
                            .heads = int(t.shape.heads),
                            .head_dim = int(qw_tower_head_dim(&t.shape)),
                            .projected = t.projected,
                            .stride = multiply(qkv, t.inputs, patches, t.projected, 1),
                            .bias = qkv.bias,
                            .placed = t.placed,
                            .out = t.inputs,
                            .out_stride = int(padded(t.shape.width))};
        for (size_t j = 0; j < size_t(a.head_dim / 2); j++)
            a.frequencies[j] = float(qw_tower_frequency(&t.shape, j));
        launch_tower_placing(launch, a);
        launch_tower_attention(launch, a);
        update_and_normalize(contract(QW_TOWER_OUT, t.inputs, patches), QW_TOWER_FFN_NORM, block);
    }

    void feed_forward(qw_tower_part next_norm) const {
        expand(QW_TOWER_UP, patches);
        update_and_normalize(contract(QW_TOWER_DOWN, t.projected, patches), next_norm, block + 1);
    }

    void merge() const {
        int tokens = patches / QW_TOKEN_PATCHES;
        expand(QW_TOWER_MERGER_UP, tokens);
        TowerUpdate u = contract(QW_TOWER_MERGER_DOWN, t.projected, tokens);
        u.residual = t.embeddings;
        u.accumulates = false;
        launch_tower_update(launch, u);
    }
};

void free_image(Tower &t) {
    deallocate(*t.gpu, t.scratch, t.scratch_bytes);
    t.scratch = nullptr;
}

qw_status begin_image(Tower &t, qw_pixels pixels, qw_error *err) {
    free_image(t);
    t.grid = pixels.grid;
    t.scratch_bytes = lay_out_image(t, nullptr);
    QW_TRY(allocate(*t.gpu, &t.scratch, t.scratch_bytes, "an image's activations", err));
    lay_out_image(t, t.scratch);
    CUDA_TRY(cudaMemsetAsync(t.scratch, 0, t.scratch_bytes, t.gpu->stream));
    CUDA_TRY(cudaMemcpyAsync(t.rgb, pixels.rgb,
                             qw_grid_tokens(t.grid) * QW_TOKEN_PATCHES * QW_PATCH_VALUES,
                             cudaMemcpyHostToDevice, t.gpu->stream));
    return QW_OK;
}

/* It waits for each stage, so that the caller can tell how long the GPU has been kept busy. */
qw_status run_stage(qw_tower *base, qw_pixels pixels, size_t block, float *embeddings,
                    qw_error *err) {
    Tower &t = *reinterpret_cast<Tower *>(base);
    Gpu &gpu = *t.gpu;
    size_t tokens = qw_grid_tokens(pixels.grid);
    bool is_last = block + 1 == base->stages;
    Stage stage = {
        t, {&gpu.device, gpu.stream, Phase::PREFILL, false}, block, int(tokens) * QW_TOKEN_PATCHES};
    if (block == 0) {
        QW_TRY(begin_image(t, pixels, err));
        stage.embed();
    }
    stage.attend();
    stage.feed_forward(is_last ? QW_TOWER_MERGER_NORM : QW_TOWER_ATTENTION_NORM);
    if (is_last) {
        stage.merge();
        CUDA_TRY(cudaMemcpyAsync(embeddings, t.embeddings, tokens * t.shape.hidden * sizeof(float),
                                 cudaMemcpyDeviceToHost, gpu.stream));
    }
    CUDA_TRY(cudaGetLastError());
    CUDA_TRY(cudaStreamSynchronize(gpu.stream));
    if (is_last) free_image(t);
    return QW_OK;
}

void close_tower(qw_tower *base) {
    auto *t = reinterpret_cast<Tower *>(base);
    free_image(*t);
    deallocate(*t->gpu, t->weights, t->base.bytes);
    free(t->layers);
    free(t);
}

/* --- Loading --- */

size_t lay_out_layers(Tower &t, const qw_tower_weights *weights, void *block) {
    Carver c = {static_cast<char *>(block), 0};
    for (size_t i = 0; i < qw_tower_layer_count(&t.shape); i++) {
        qw_tower_layer about = qw_tower_describe_layer(weights, i);
        Layer &l = t.layers[i];
        l.matrix = {qw_plain_layout(QW_F16), about.rows, padded(about.cols), nullptr};
        l.weight_bytes = qw_tower_part_multiplies(about.part)
                             ? qw_matrix_bytes(&l.matrix)
                             : about.rows * about.cols * sizeof(float);
        c.carve(l.weight, l.weight_bytes);
        c.carve(l.bias, padded(about.biases));
        l.matrix.data = l.weight;
    }
    return c.used;
}

struct Packing {
    const qw_tower_layer &from;
    const qw_matrix &matrix;
    uint8_t *tiles;
};

void pack_tile(void *context, size_t tile, size_t) {
    const Packing &p = *static_cast<const Packing *>(context);
    size_t first = tile * QW_TILE_ROWS;
    auto *rows = static_cast<float *>(qw_alloc(QW_TILE_ROWS * p.matrix.cols, sizeof(float)));
    for (size_t r = 0; r < qw_min(QW_TILE_ROWS, p.from.rows - first); r++)
        memcpy(rows + r * p.matrix.cols, p.from.weight + (first + r) * p.from.cols,
               p.from.cols * sizeof(float));
    qw_tile_pack(QW_F16, rows, p.matrix.cols, p.tiles + tile * qw_matrix_tile_bytes(&p.matrix));
    free(rows);
}

cudaError_t upload(Gpu &gpu, const qw_tower_layer &from, const Layer &to) {
    Packing packing = {from, to.matrix, nullptr};
    if (qw_tower_part_multiplies(from.part)) {
        packing.tiles = static_cast<uint8_t *>(qw_alloc(to.weight_bytes, 1));
        qw_pool_run(gpu.transfer.pool, qw_matrix_tiles(&to.matrix), pack_tile, &packing);
    }
    const void *weight = packing.tiles ? static_cast<void *>(packing.tiles) : from.weight;
    cudaError_t error =
        cudaMemcpyAsync(to.weight, weight, to.weight_bytes, cudaMemcpyHostToDevice, gpu.stream);
    if (!error && from.bias)
        error = cudaMemcpyAsync(to.bias, from.bias, from.biases * sizeof(float),
                                cudaMemcpyHostToDevice, gpu.stream);
    if (!error) error = cudaStreamSynchronize(gpu.stream);
    free(packing.tiles);
    return error;
}

qw_status load_layers(Tower &t, const qw_tower_weights *weights, qw_error *err) {
    Gpu &gpu = *t.gpu;
    t.base.bytes = lay_out_layers(t, weights, nullptr);
    QW_TRY(allocate(gpu, &t.weights, t.base.bytes, "the vision tower", err));
    CUDA_TRY(cudaMemsetAsync(t.weights, 0, t.base.bytes, gpu.stream));
    lay_out_layers(t, weights, t.weights);
    for (size_t i = 0; i < qw_tower_layer_count(&t.shape); i++) {
        qw_tower_layer layer;
        qw_status st = qw_tower_read_layer(weights, i, gpu.transfer.pool, &layer, err);
        cudaError_t error = st == QW_OK ? upload(gpu, layer, t.layers[i]) : cudaSuccess;
        qw_tower_layer_free(&layer);
        QW_TRY(st);
        CUDA_TRY(error);
    }
    return QW_OK;
}

} // namespace

qw_status open_tower(qw_backend *backend, const qw_tower_weights *weights, qw_tower **out,
                     qw_error *err) {
    auto *t = static_cast<Tower *>(qw_alloc(1, sizeof(Tower)));
    *t = {{run_stage, close_tower, "cuda", weights->shape.blocks},
          &gpu_of(backend),
          weights->shape,
          static_cast<Layer *>(qw_alloc(qw_tower_layer_count(&weights->shape), sizeof(Layer)))};
    qw_status st = load_layers(*t, weights, err);
    if (st != QW_OK) close_tower(&t->base);
    *out = st == QW_OK ? &t->base : nullptr;
    return st;
}

} // namespace qw
