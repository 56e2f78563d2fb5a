#include "chat/report.h"

#include "base/log.h"

const char *qw_ending_name(qw_ending ending) {
    static const char *const NAMES[] = {"stop",   "stop-string", "tool-calls",
                                        "length", "cancelled",   "error"};
    return NAMES[ending];
}

const char *qw_origin_name(qw_origin origin) {
    static const char *const NAMES[] = {"nothing", "live", "undo", "disk"};
    return NAMES[origin];
}

static void log_request(const qw_report *report) {
    const qw_outcome *o = report->outcome;
    qw_buf line = {0};
    qw_buf_printf(&line, "%s cached=%zu prefill=%zu generated=%zu ttft=%.3fs",
                  o->cached_tokens > 0 ? "HIT" : "MISS", o->cached_tokens, o->computed_tokens,
                  o->generated_tokens, o->first_token_seconds);
    qw_buf_printf(&line, " prefill_tps=%.1f decode_tps=%.1f", qw_prefill_rate(o),
                  qw_decode_rate(o));
    if (qw_of_all_sources(o->drafted_tokens) > 0)
        qw_buf_printf(&line, " drafts=%zu/%zu", qw_of_all_sources(o->accepted_tokens),
                      qw_of_all_sources(o->drafted_tokens));
    if (o->encoded_images > 0)
        qw_buf_printf(&line, " images=%zu/%.3fs", o->encoded_images, o->encode_seconds);
    if (o->origin != QW_FROM_NOTHING) qw_buf_printf(&line, " from=%s", qw_origin_name(o->origin));
    if (o->origin == QW_FROM_DISK) qw_buf_printf(&line, ":%s", qw_save_kind_name(o->save_kind));
    if (o->restored_bytes > 0)
        qw_buf_printf(&line, " read=%.1fMiB/%.3fs", (double)o->restored_bytes / QW_MIB,
                      o->restore_seconds);
    if (o->queue_seconds >= 0.01) qw_buf_printf(&line, " waited=%.2fs", o->queue_seconds);
    if (o->preemptions > 0) qw_buf_printf(&line, " preempted=%zu", o->preemptions);
    qw_buf_printf(&line, " finish=%s id=%s", qw_ending_name(report->ending), report->id);
    if (report->model) qw_buf_printf(&line, " model=%s", report->model);
    if (report->ending == QW_ENDED_IN_ERROR) qw_buf_printf(&line, "; %s", o->error.message);
    if (report->why->reread_tokens > 0)
        qw_buf_printf(&line, "; re-read %zu tokens of earlier turns: %s",
                      report->why->reread_tokens, report->why->reread_cause);
    if (report->why->cause) qw_buf_printf(&line, "; %s", report->why->detail.data);
    qw_log("%s", line.data);
    if (report->why->advice.size > 0) qw_warn("%s", report->why->advice.data);
    qw_buf_free(&line);
}

void qw_report_publish(const qw_report *report, qw_observer observer) {
    const qw_outcome *o = report->outcome;
    if (observer.ended) observer.ended(observer.context, report);
    if (!report->ahead)
        log_request(report);
    else if (o->computed_tokens > 0)
        qw_log("AHEAD cached=%zu prefill=%zu%s", o->cached_tokens, o->computed_tokens,
               o->status == QW_OK ? "" : " (overtaken)");
}
