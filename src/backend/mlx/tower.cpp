#include "backend/mlx/tower.h"

#include <mlx/fast.h>
#include <mlx/memory.h>

#include <numbers>

extern "C" {
#include "base/units.h"
}

namespace qw::mlx {
namespace {

Arrays tanh_gelu_formula(const Arrays &in) {
    array u = to_f32(in[0]);
    array inner = array(std::sqrt(2 / std::numbers::pi_v<float>)) * (u + 0.044715F * u * u * u);
    return {mx::astype(0.5F * u * (1.0F + mx::tanh(inner)), in[0].dtype())};
}

Arrays gelu_formula(const Arrays &in) {
    array u = to_f32(in[0]);
    return {
        mx::astype(0.5F * u * (1.0F + mx::erf(u / std::numbers::sqrt2_v<float>)), in[0].dtype())};
}

/* Products have 16 bits on a GPU. The residual, which grows large, is f32 everywhere. */
class Tower : public qw_tower {
  public:
    Tower(Runner &on, const qw_tower_shape &shape)
        : qw_tower{}, runner(on), s(shape), type(on.is_like_gpu ? mx::bfloat16 : mx::float32),
          attention(on.graph->attention), tanh_gelu(elementwise(tanh_gelu_formula, on.is_like_gpu)),
          gelu(elementwise(gelu_formula, on.is_like_gpu)) {
        attention.has_fused_kernel =
            can_fuse_attention(s.heads, s.heads, qw_tower_head_dim(&s), attention.type);
    }

    mx::Dtype type_of(qw_tower_part part) const {
        return qw_tower_part_multiplies(part) ? type : mx::float32;
    }
    /* In the order of their indices. */
    void add_layer(const qw_tower_layer &layer);
    void run_stage(qw_pixels pixels, size_t stage, float *embeddings);

    Runner &runner;

  private:
    struct Layer {
        array weight;
        std::optional<array> bias;
    };
    struct Image {
        array residual; /* [patch][width] */
        Rotation rotation;
    };

    const Layer &layer_of(qw_tower_part part, size_t block = 0) const {
        return layers[qw_tower_layer_index(&s, part, block)];
    }
    array linear(qw_tower_part part, size_t block, const array &x) const;
    array norm(qw_tower_part part, size_t block, const array &x) const;
    Image embed(qw_pixels pixels) const;
    array run_block(size_t block, const Image &in) const;

    qw_tower_shape s;
    mx::Dtype type;
    Attention attention;
    Formula tanh_gelu, gelu;
    std::vector<Layer> layers;
    std::optional<Image> image;
};

void Tower::add_layer(const qw_tower_layer &layer) {
    mx::Dtype held = type_of(layer.part);
    mx::Shape shape = {int(layer.rows), int(layer.cols)};
    Layer added = {mx::astype(array(layer.weight, shape, mx::float32), held), {}};
    added.weight.eval();
    if (layer.bias) added.bias = array(layer.bias, {int(layer.biases)}, held);
    layers.push_back(std::move(added));
}

array Tower::linear(qw_tower_part part, size_t block, const array &x) const {
    const Layer &layer = layer_of(part, block);
    return mx::addmm(*layer.bias, mx::astype(x, type), mx::transpose(layer.weight));
}

array Tower::norm(qw_tower_part part, size_t block, const array &x) const {
    const Layer &layer = layer_of(part, block);
    return mx::fast::layer_norm(x, mx::flatten(layer.weight), layer.bias, QW_TOWER_EPS);
}

Tower::Image Tower::embed(qw_pixels pixels) const {
    constexpr int TAPS = 4;
    size_t patches = qw_grid_tokens(pixels.grid) * QW_TOKEN_PATCHES;
    array values = allocate({int(patches), QW_PATCH_VALUES}, mx::float32);
    array rows = allocate({TAPS, int(patches)}, mx::uint32);
    array shares = allocate({TAPS, int(patches), 1}, mx::float32);
    float *value = values.data<float>();
    uint32_t *row = rows.data<uint32_t>();
    float *share = shares.data<float>();
    run_tasks(runner.pool, patches, [&](size_t patch) {
        qw_tower_patch_values(&s, pixels, patch, value + patch * QW_PATCH_VALUES);
        qw_position_taps taps = qw_tower_position_taps(s.table_side, pixels.grid, patch);
        for (size_t i = 0; i < TAPS; i++) {
            row[i * patches + patch] = uint32_t(taps.rows[i]);
            share[i * patches + patch] = taps.weights[i];
        }
    });
    array positions = mx::sum(mx::take(layer_of(QW_TOWER_POSITIONS).weight, rows, 0) * shares, 0);

    size_t pairs = qw_tower_head_dim(&s) / 2;
    std::vector<double> frequencies;
    for (size_t j = 0; j < pairs; j++) frequencies.push_back(qw_tower_frequency(&s, j));
    auto angle = [&](size_t patch, size_t j) {
        qw_patch_place place = qw_patch_place_of(pixels.grid, patch);
        return double(j < pairs / 2 ? place.y : place.x) * frequencies[j];
    };
    return {positions + linear(QW_TOWER_PATCHES, 0, values), Rotation(patches, pairs, angle)};
}

array Tower::run_block(size_t block, const Image &in) const {
    int patches = in.residual.shape(0);
    int heads = int(s.heads);
    array qkv = linear(QW_TOWER_QKV, block, norm(QW_TOWER_ATTENTION_NORM, block, in.residual));
    qkv = mx::swapaxes(mx::reshape(qkv, {1, patches, 3 * heads, -1}), 1, 2);
    array qk = mx::astype(in.rotation(cut(qkv, 1, 0, 2 * heads)), attention.type);
    array mixed = attention.unmasked(cut(qk, 1, 0, heads), cut(qk, 1, heads, 2 * heads),
                                     mx::astype(cut(qkv, 1, 2 * heads, 3 * heads), attention.type));
    mixed = mx::reshape(mx::swapaxes(mixed, 1, 2), {patches, -1});
    array residual = in.residual + linear(QW_TOWER_OUT, block, mixed);
    array hidden = linear(QW_TOWER_UP, block, norm(QW_TOWER_FFN_NORM, block, residual));
    return residual + linear(QW_TOWER_DOWN, block, tanh_gelu({hidden})[0]);
}

/* A stage is one block. It ends when the device is done, so that a reply's next token does not wait
 * behind several. */
void Tower::run_stage(qw_pixels pixels, size_t stage, float *embeddings) {
    std::optional<Image> now = std::exchange(image, std::nullopt);
    if (stage == 0) now = embed(pixels);
    now.value().residual = run_block(stage, now.value());
    if (stage + 1 < stages) {
        now->residual.eval();
        image = std::move(now);
        return;
    }
    array tokens = mx::reshape(norm(QW_TOWER_MERGER_NORM, 0, now->residual),
                               {-1, int(QW_TOKEN_PATCHES * s.width)});
    array hidden = gelu({linear(QW_TOWER_MERGER_UP, 0, tokens)})[0];
    array out = mx::contiguous(to_f32(linear(QW_TOWER_MERGER_DOWN, 0, hidden)));
    out.eval();
    memcpy(embeddings, out.data<float>(), out.nbytes());
}

qw_status run_tower(qw_tower *base, qw_pixels pixels, size_t stage, float *embeddings,
                    qw_error *err) {
    Tower &tower = *static_cast<Tower *>(base);
    return call_mlx(tower.runner, err, [&] { tower.run_stage(pixels, stage, embeddings); });
}

void close_tower(qw_tower *base) {
    Tower *tower = static_cast<Tower *>(base);
    qw_error ignored; /* Nothing can be done about a failure here. */
    call_mlx(tower->runner, &ignored, [&] {
        delete tower;
        mx::clear_cache();
    });
}

qw_status load_tower(Tower &tower, const qw_tower_weights *weights, qw_error *err) {
    Runner &r = tower.runner;
    size_t count = qw_tower_layer_count(&weights->shape);
    for (size_t i = 0; i < count; i++) {
        qw_tower_layer layer = qw_tower_describe_layer(weights, i);
        tower.bytes += layer.rows * layer.cols * tower.type_of(layer.part).size();
    }
    size_t used = mx::get_active_memory() + r.pass_bytes;
    if (used + tower.bytes > r.device_bytes)
        return QW_FAIL(err, QW_NO_MEMORY, "the vision tower needs %s, and the %s has %s left",
                       qw_format_bytes(tower.bytes).text, r.device_name,
                       qw_format_bytes(r.device_bytes - qw_min(used, r.device_bytes)).text);
    qw_status st = QW_OK;
    for (size_t i = 0; i < count && st == QW_OK; i++) {
        qw_tower_layer layer;
        st = qw_tower_read_layer(weights, i, r.pool, &layer, err);
        if (st == QW_OK) st = call_mlx(r, err, [&] { tower.add_layer(layer); });
        qw_tower_layer_free(&layer);
    }
    return st;
}

} // namespace

qw_status open_tower(qw_backend *backend, const qw_tower_weights *weights, qw_tower **out,
                     qw_error *err) {
    Runner &r = runner_of(backend);
    *out = nullptr;
    Tower *tower = nullptr;
    QW_TRY(call_mlx(r, err, [&] { tower = new Tower(r, weights->shape); }));
    *static_cast<qw_tower *>(tower) = {run_tower, close_tower, "MLX", weights->shape.blocks, 0};
    qw_status st = load_tower(*tower, weights, err);
    if (st == QW_OK)
        *out = tower;
    else
        close_tower(tower);
    return st;
}

} // namespace qw::mlx
