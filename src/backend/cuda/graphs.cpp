/* The CUDA graphs of decode passes. They reach sequences through cursors, so one graph serves every
 * pass of its shape. */
#include "backend/cuda/gpu.h"

namespace qw {
namespace {

bool equal(const DecodeShape &a, const DecodeShape &b) {
    return a.tokens == b.tokens && a.guesses == b.guesses &&
           a.attention.spans == b.attention.spans && a.attention.windowed == b.attention.windowed;
}

Graph *find(Gpu &gpu, const DecodeShape &shape) {
    for (Graph &graph : gpu.graphs.cached)
        if (graph.exec && equal(graph.shape, shape)) return &graph;
    return nullptr;
}

Graph &evict(Gpu &gpu) {
    Graph *oldest = gpu.graphs.cached;
    for (Graph &graph : gpu.graphs.cached)
        if (graph.last_use < oldest->last_use) oldest = &graph;
    if (oldest->exec) cudaGraphExecDestroy(oldest->exec);
    *oldest = {};
    return *oldest;
}

cudaError_t capture(Gpu &gpu, const DecodeShape &shape) {
    if (find(gpu, shape)) return cudaSuccess;
    Graph &out = evict(gpu);
    cudaGraph_t graph = nullptr;
    cudaError_t error = cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeThreadLocal);
    if (error) return error;
    enqueue_decode(gpu, shape);
    cudaError_t launching = cudaGetLastError();
    error = cudaStreamEndCapture(gpu.stream, &graph);
    if (launching) error = launching;
    cudaGraphExec_t exec = nullptr;
    if (!error) error = cudaGraphInstantiate(&exec, graph, 0);
    if (graph) cudaGraphDestroy(graph);
    if (!error) out = {shape, exec, ++gpu.graphs.uses};
    return error;
}

/* A lone sequence's drafts are captured together. The engine times drafts, and would give up on
 * them after several slow ones. */
cudaError_t capture_drafts(Gpu &gpu, DecodeShape shape) {
    for (shape.tokens = 2; shape.tokens <= DRAFT_TOKENS; shape.tokens++)
        if (cudaError_t error = capture(gpu, shape)) return error;
    return cudaSuccess;
}

} // namespace

cudaError_t launch_decode(Gpu &gpu, const DecodeShape &shape) {
    if (!find(gpu, shape) && shape.attention.spans == 1 && shape.tokens > 1)
        if (cudaError_t error = capture_drafts(gpu, shape)) return error;
    if (cudaError_t error = capture(gpu, shape)) return error;
    Graph *graph = find(gpu, shape);
    graph->last_use = ++gpu.graphs.uses;
    return cudaGraphLaunch(graph->exec, gpu.stream);
}

void free_graphs(Gpu &gpu) {
    for (Graph &graph : gpu.graphs.cached)
        if (graph.exec) cudaGraphExecDestroy(graph.exec);
}

} // namespace qw
