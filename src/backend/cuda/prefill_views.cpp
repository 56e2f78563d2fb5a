/* The ways in which the parts of a prefill see its tokens: as the spans that it was given, as
 * longer ones for attention, and as only those tokens whose output is wanted. */
#include "backend/cuda/gpu.h"

namespace qw {
namespace {

bool continues(const Cursor &span, const Cursor &before) {
    return span.memory == before.memory && span.position == before.position + before.tokens &&
           span.opening == before.opening && span.recent == before.recent;
}

/* A snapshot ends a span, and attention would read all keys once more for the tokens after it. */
void join_spans(const PrefillPass &pass, PrefillPass &joined) {
    for (size_t i = 0; i < pass.count; i++) {
        if (i > 0 && !pass.images[i].embeddings && !pass.images[i - 1].embeddings &&
            continues(pass.spans[i], pass.spans[i - 1])) {
            joined.spans[joined.count - 1].tokens += pass.spans[i].tokens;
            continue;
        }
        joined.images[joined.count] = pass.images[i];
        joined.spans[joined.count++] = pass.spans[i];
    }
    joined.tokens = pass.tokens;
}

void list_scored_ends(const Gpu &gpu, const bool *scores_end, PrefillViews &views) {
    const PrefillPass &pass = views.spans;
    PrefillPass &ends = views.ends;
    for (size_t i = 0, end = 0; i < pass.count; i++) {
        Cursor last = pass.spans[i];
        end += size_t(last.tokens);
        if (!scores_end[i]) continue;
        int skipped = last.tokens - 1;
        last.index += skipped;
        last.position += pass.images[i].embeddings ? 0 : skipped;
        last.tokens = 1;
        if (pass.placements) ends.placements[ends.count] = pass.placements[end - 1];
        ends.images[ends.count] =
            qw_image_span_from(pass.images[i], size_t(skipped), gpu.base.shape->hidden);
        views.end_rows[ends.count] = end - 1;
        ends.spans[ends.count++] = last;
    }
    ends.tokens = int(ends.count);
}

} // namespace

PrefillViews upload_views(const Gpu &gpu, const PrefillPass &pass, const bool *scores_end) {
    PrefillViews views = {.spans = pass, .needs_every_output = !scores_end};
    views.spans.placements = views.joined.placements = gpu.feed.placements;
    if (gpu.feed.placements) views.ends.placements = gpu.feed.placements + gpu.base.best_prefill;
    join_spans(pass, views.joined);
    if (scores_end) list_scored_ends(gpu, scores_end, views);
    Cursor cursors[PREFILL_CURSORS];
    size_t count = 0;
    for (PrefillPass *view : {&views.spans, &views.joined, &views.ends}) {
        view->on_device = gpu.buffers.prefill_cursors + count;
        for (size_t i = 0; i < view->count; i++) cursors[count++] = view->spans[i];
    }
    cudaMemcpyAsync(gpu.buffers.prefill_cursors, cursors, count * sizeof *cursors,
                    cudaMemcpyHostToDevice, gpu.stream);
    return views;
}

} // namespace qw
