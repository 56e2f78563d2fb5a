/* Compares the GPU with MLX's CPU device at start-up. The tests cover only the CPU device. */
#include <mlx/fast.h>
#include <mlx/transforms.h>

#include <cmath>

#include "backend/mlx/runner.h"

extern "C" {
#include "base/log.h"
}

namespace qw::mlx {
namespace {

/* Rounding to bf16 stays well below this, and a wrong layout gives about 1. */
constexpr double TOLERANCE = 0.05;

struct Probe {
    const char *name;
    Arrays inputs;
    std::function<Arrays(const Arrays &)> run;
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
            [](const Arrays &in) {
                return mx::fast::gated_delta_update(in[0], in[1], in[2], in[3], in[4], in[5]);
            }};
}

Probe attention_probe(uint64_t &seed, const qw_shape &s, mx::Dtype type, int count) {
    mx::Shape kv = {1, int(s.kv_heads), count + 9, int(s.head_dim)};
    return {"attention",
            {draw(seed, {1, int(s.heads), count, int(s.head_dim)}, type, 1),
             draw(seed, kv, type, 1), draw(seed, kv, type, 1)},
            [=](const Arrays &in) -> Arrays {
                return {mx::fast::scaled_dot_product_attention(in[0], in[1], in[2], 0.25F, -1,
                                                               count > 1 ? "causal" : "")};
            }};
}

Probe product_probe(uint64_t &seed, mx::Dtype type, int count) {
    static constexpr int ROWS = 64, COLS = 128, GROUP = 64, BITS = 4;
    array codes = allocate({ROWS, COLS * BITS / 32}, mx::uint32);
    for (size_t i = 0; i < codes.size(); i++)
        codes.data<uint32_t>()[i] = uint32_t(qw_random_next(&seed));
    return {"a quantised product",
            {draw(seed, {count, COLS}, type, 1), codes,
             draw(seed, {ROWS, COLS / GROUP}, type, 0.1F),
             draw(seed, {ROWS, COLS / GROUP}, type, 0.1F)},
            [](const Arrays &in) -> Arrays {
                return {mx::quantized_matmul(in[0], in[1], in[2], in[3], true, GROUP, BITS)};
            }};
}

/* The largest among the probe's outputs; infinite for NaN. */
double relative_error(const Probe &probe, mx::Stream device, mx::Stream cpu) {
    use_stream(device);
    Arrays got = probe.run(probe.inputs);
    mx::eval(got);
    use_stream(cpu);
    Arrays widened;
    for (const array &x : probe.inputs)
        widened.push_back(x.dtype() == mx::uint32 ? x : mx::astype(x, mx::float32));
    Arrays want = probe.run(widened);
    double worst = 0;
    for (size_t i = 0; i < got.size(); i++) {
        array ratio = mx::sum(mx::square(got[i] - want[i])) / mx::sum(mx::square(want[i]));
        double error = std::sqrt(double(ratio.item<float>()));
        worst = std::isnan(error) ? HUGE_VAL : std::max(worst, error);
    }
    use_stream(device);
    return worst;
}

} // namespace

double compare_devices(const Runner &r, mx::Dtype attention_type, mx::Stream cpu) {
    const qw_shape &s = *r.shape;
    uint64_t seed = 1;
    double worst = 0;
    for (int count : {1, 35}) { /* Metal has other kernels for one token than for many. */
        std::vector<Probe> probes = {product_probe(seed, r.tensors.type(), count),
                                     attention_probe(seed, s, attention_type, count)};
        if (qw_shape_delta_layers(&s) > 0)
            probes.push_back(delta_probe(seed, s, r.tensors.type(), count));
        for (const Probe &probe : probes) {
            double error = relative_error(probe, r.stream, cpu);
            worst = std::max(worst, error);
            if (error > TOLERANCE)
                qw_warn("%s of %d tokens differs by %.0f%% between the %s and MLX's CPU device, so "
                        "replies may be wrong; --backend cpu avoids MLX",
                        probe.name, count, 100 * error, r.device_name);
        }
    }
    return worst;
}

} // namespace qw::mlx
