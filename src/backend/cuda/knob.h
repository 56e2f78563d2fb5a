#pragma once
#include <stdlib.h>
static inline int knob(const char *name, int fallback) {
    const char *value = getenv(name);
    return value ? atoi(value) : fallback;
}

#include <stdio.h>
#include <algorithm>
#include <vector>
struct TraceAll { unsigned long long *dev; int count, blocks[400], warps[400]; };
inline TraceAll trace_all;
static inline unsigned long long *trace_slot(int blocks, int warps) {
    if (!knob("TRACE", 0)) return nullptr;
    TraceAll &t = trace_all; t.blocks[t.count] = blocks; t.warps[t.count] = warps;
    return t.dev + 8192 * t.count++;
}
static inline void trace_begin() { if (!trace_all.dev) cudaMalloc((void **)&trace_all.dev, 400 * 8192 * 8); trace_all.count = 0; }
static inline void trace_print() {
    TraceAll &t = trace_all; std::vector<unsigned long long> h(400 * 8192);
    cudaMemcpy(h.data(), t.dev, h.size() * 8, cudaMemcpyDeviceToHost);
    auto q = [&](int k, int w, int p) { std::vector<unsigned long long> v; for (int b = 0; b < std::min(t.blocks[k], 2048); b++) v.push_back(h[k * 8192 + b * 4 + w]); std::sort(v.begin(), v.end()); return v[(v.size() - 1) * p / 100]; };
    for (int k = 50; k < 61; k++) { auto z = q(k - 1, 3, 100); auto f = [&](int w, int p) { return double((long long)(q(k, w, p) - z)) / 1000; };
        printf("%4dx%-2d start %5.1f %5.1f release %4.1f %4.1f summed %4.1f %4.1f end %4.1f %4.1f %4.1f\n", t.blocks[k], t.warps[k], f(0, 0), f(0, 100), f(1, 0), f(1, 100), f(2, 50), f(2, 100), f(3, 0), f(3, 50), f(3, 100)); }
    printf("first to head %.1f\n", double(q(t.count - 1, 1, 0) - q(0, 0, 0)) / 1000);
}
