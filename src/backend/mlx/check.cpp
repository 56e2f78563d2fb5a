#include "backend/mlx/check.h"

#include <mlx/fast.h>
#include <mlx/transforms.h>

#include <cmath>
#include <functional>

namespace qw::mlx {
namespace {

/* Sums in bf16 stay well below this relative error, and a wrong layout gives about 1. */
constexpr double TOLERANCE = 0.2;

/* `run` is told whether it runs on the device under test. */
struct Probe {
    std::string name;
    Arrays inputs;
    std::function<Arrays(const Arrays &, bool)> run;
};

/* Uniform around `middle`. */
array draw(uint64_t &seed, mx::Shape shape, mx::Dtype type, float reach, float middle = 0) {
    size_t count = 1;
    for (int size : shape) count *= size_t(size);
    std::vector<float> values(count);
    for (float &value : values)
        value = middle + reach * (float(qw_random_next(&seed) >> 40) * 0x1p-23F - 1);
    return array(values.data(), std::move(shape), type);
}

Probe delta_probe(uint64_t &seed, const qw_shape &s, mx::Dtype type, int count) {
    int heads = int(s.value_heads);
    mx::Shape keys = {1, count, int(s.key_heads), QW_DELTA_DIM};
    return {"DeltaNet",
            {draw(seed, keys, type, 0.15F), draw(seed, keys, type, 0.15F),
             draw(seed, {1, count, heads, QW_DELTA_DIM}, type, 1),
             draw(seed, {1, count, heads}, mx::float32, 0.1F, 0.9F),
             draw(seed, {1, count, heads}, mx::float32, 0.5F, 0.5F),
             draw(seed, {1, heads, QW_DELTA_DIM, QW_DELTA_DIM}, mx::float32, 0.1F)},
            [](const Arrays &in, bool) {
                return mx::fast::gated_delta_update(in[0], in[1], in[2], in[3], in[4], in[5]);
            }};
}

/* With `is_deep`, the device takes the path of a prefill whose scores would not fit. */
Probe attention_probe(uint64_t &seed, const qw_shape &s, Attention attention, int count, int rows,
                      bool is_deep) {
    mx::Shape kv = {1, int(s.kv_heads), rows + 1, int(s.head_dim)}; /* KV has spare rows. */
    Attention plain = {mx::float32, false, SIZE_MAX};
    if (is_deep) attention.score_bytes = s.heads * size_t(rows * count);
    return {"attention to " + std::to_string(rows) + " keys",
            {draw(seed, {1, int(s.heads), count, int(s.head_dim)}, attention.type, 6),
             draw(seed, kv, attention.type, 1), draw(seed, kv, attention.type, 1)},
            [=](const Arrays &in, bool is_tested) -> Arrays {
                return {
                    (is_tested ? attention : plain).causal(in[0], in[1], in[2], rows - count, {})};
            }};
}

/* Metal's fastest kernels need a multiple of 512 columns, and 4 rows for each expert. */
Probe product_probe(uint64_t &seed, Format format, mx::Dtype type, int count, bool experts) {
    static constexpr int EXPERTS = 4, ROWS = 128, COLS = 512;
    mx::Shape shape = experts ? mx::Shape{EXPERTS, ROWS, COLS} : mx::Shape{ROWS, COLS};
    Arrays inputs = {draw(seed, shape, dtype_of(format.floats), 1)};
    if (format.mode != Mode::FLOATS)
        inputs = mx::quantize(inputs[0], format.group_cols, format.bits, name_of(format.mode));
    size_t parts = inputs.size();
    inputs.push_back(draw(seed, {count, COLS}, type, 1));
    auto run = [=](const Arrays &in, bool) -> Arrays {
        Matrix m = {format, in[0]};
        if (parts > 1) m.scales = in[1];
        if (parts > 2) m.offsets = in[2];
        if (!experts) return {m.times(in[parts])};
        array x = mx::expand_dims(in[parts], 1);
        if (count == 1) return {m.times_experts(x, array({0U}), array({3U, 0U, 2U}))};
        array steps = mx::arange(0, count * EXPERTS, EXPERTS, mx::uint32);
        return {m.times_experts(x, {}, mx::floor_divide(steps, array(count, mx::uint32)))};
    };
    std::string bits = format.mode == Mode::AFFINE ? std::to_string(format.bits) + "-bit " : "";
    return {(experts ? "the product of experts with " : "a product with ") + bits +
                name_of(format.mode) + " weights",
            inputs, run};
}

/* Metal has other kernels for one token than for many, and for one token on over 4,096 keys. */
std::vector<Probe> probes_for(const Tensors &tensors, Attention attention, int count) {
    const qw_shape &s = tensors.plan.shape;
    uint64_t seed = uint64_t(count);
    std::vector<Probe> probes = {
        attention_probe(seed, s, attention, count, count + 9, false),
        attention_probe(seed, s, attention, count, count == 1 ? 4200 : 1100, count > 1)};
    for (bool experts : {false, true})
        for (Format format : tensors.formats(experts))
            probes.push_back(product_probe(seed, format, tensors.type(), count, experts));
    if (qw_shape_delta_layers(&s) > 0)
        probes.push_back(delta_probe(seed, s, tensors.type(), count));
    return probes;
}

/* The largest among the probe's outputs; infinite for NaN. */
double relative_error(const Probe &probe, mx::Stream device, mx::Stream cpu) {
    mx::eval(probe.inputs);
    use_stream(device);
    Arrays got = probe.run(probe.inputs, true);
    mx::eval(got);
    use_stream(cpu);
    Arrays widened;
    for (const array &x : probe.inputs)
        widened.push_back(mx::issubdtype(x.dtype(), mx::floating) ? to_f32(x) : x);
    Arrays want = probe.run(widened, false);
    double worst = 0;
    for (size_t i = 0; i < got.size(); i++) {
        array ratio = mx::sum(mx::square(got[i] - want[i])) / mx::sum(mx::square(want[i]));
        double error = std::sqrt(double(ratio.item<float>()));
        worst = std::isnan(error) ? HUGE_VAL : std::max(worst, error);
    }
    return worst;
}

} // namespace

qw_status check_device(const Tensors &tensors, Attention attention, mx::Stream device,
                       mx::Stream cpu, double *worst_error, qw_error *err) {
    use_stream(cpu);
    for (int count : {1, 35}) {
        for (const Probe &probe : probes_for(tensors, attention, count)) {
            double error = relative_error(probe, device, cpu);
            *worst_error = std::max(*worst_error, error);
            if (error <= TOLERANCE) continue;
            return QW_FAIL(err, QW_UNSUPPORTED,
                           "MLX computes wrongly on this GPU: for %d token%s, %s differs by %.0f%% "
                           "from its CPU device",
                           count, count == 1 ? "" : "s", probe.name.c_str(), 100 * error);
        }
    }
    return QW_OK;
}

} // namespace qw::mlx
