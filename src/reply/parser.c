/* Each read_* function returns whether it made progress; if not, it needs more output. */
#include "reply/parser.h"

#include <stdlib.h>

#include "base/utf8.h"

enum {
    /* A call is kept from the stream until its arguments are this long, so that a short one that
     * breaks off never reaches the client as a call. */
    STREAM_AFTER_BYTES = 256,
    /* Repairs that go back over an unclosed call stop once the parser has read the output this
     * many times over, which keeps the time linear. */
    MAX_REREADS = 16,
};

static qw_output whole_output(const qw_parser *p) {
    return (qw_output){qw_buf_str(&p->output), p->output_state, p->config.tools};
}

static qw_output output_for_call(const qw_parser *p, size_t at) {
    return p->in_reasoning ? qw_think_tokens_limit(&p->think_tokens, whole_output(p), at)
                           : whole_output(p);
}

static bool may_reread(const qw_parser *p) {
    return p->reread_bytes < MAX_REREADS * p->reader.at;
}

static void take_prose(qw_parser *p, size_t end) {
    qw_str text = qw_str_slice(qw_buf_str(&p->output), p->at, end);
    qw_markdown_add(&p->markdown, text);
    if (!p->doubtful_end.exists)
        qw_stop_filter_add(p->in_reasoning ? &p->reasoning : &p->text, text);
    p->at = end;
}

/* --- The reasoning and the answer --- */

static void begin_section(qw_parser *p, size_t at, bool reasoning) {
    p->at = p->answer_start = at;
    p->in_reasoning = reasoning;
    p->at_section_start = p->config.has_think_tags;
    p->markdown = (qw_markdown){0};
    p->in_quoted_wrapper = false;
    qw_stop_filter_skip(reasoning ? &p->reasoning : &p->text, reasoning ? QW_SPACE : "\r\n");
}

static bool read_section_start(qw_parser *p) {
    qw_output output = whole_output(p);
    qw_think_tag tag = qw_think_tag_at_start(&output, p->at, p->in_reasoning);
    if (tag.role == QW_THINK_TEXT)
        p->at_section_start = false;
    else if (tag.role != QW_THINK_UNDECIDED)
        begin_section(p, tag.end, p->in_reasoning || tag.role == QW_THINK_OPENS);
    return tag.role != QW_THINK_UNDECIDED;
}

static void return_to_doubtful_end(qw_parser *p) {
    p->doubtful_end.exists = false;
    p->markdown = p->doubtful_end.markdown;
    p->reread_bytes += p->at - p->doubtful_end.at;
    p->at = p->doubtful_end.at;
}

/* No later tag came. After a cut it still could have, so only the template's layout counts. */
static void settle_doubtful_end(qw_parser *p) {
    qw_output output = whole_output(p);
    return_to_doubtful_end(p);
    if (p->output_state == QW_OUTPUT_ENDED_BY_MODEL ||
        qw_match_pattern(&output, p->doubtful_end.end, " \n \n").answer == QW_YES)
        begin_section(p, p->doubtful_end.end, false);
    else
        p->no_think_end_before = output.text.size;
}

static void take_think_tag(qw_parser *p, qw_think_tag tag) {
    if (tag.role == QW_THINK_CLOSES && p->doubtful_end.exists) {
        p->no_think_end_before = p->at;
        return_to_doubtful_end(p);
    } else if (tag.role == QW_THINK_CLOSES) {
        begin_section(p, tag.end, false);
    } else {
        if (!p->doubtful_end.exists)
            p->doubtful_end = (__typeof__(p->doubtful_end)){true, p->at, tag.end, p->markdown};
        take_prose(p, tag.end);
    }
}

/* --- Calls --- */

static void free_pending(qw_call_run *run) {
    for (size_t i = 0; i < run->pending.count; i++) qw_item_free(&run->pending.items[i]);
    run->pending.count = 0;
}

static void add_call_to_reply(qw_parser *p, qw_item call) {
    qw_stop_filter_flush(&p->text, false);
    QW_PUSH(&p->reply->items, call);
    qw_stop_filter_break(&p->text);
    p->markdown = (qw_markdown){0};
    p->in_reasoning = p->in_quoted_wrapper = false;
}

static void accept_run(qw_parser *p) {
    qw_call_run *run = &p->run;
    size_t count = p->config.single_call ? qw_min(run->pending.count, 1) : run->pending.count;
    for (size_t i = 0; i < count; i++) {
        add_call_to_reply(p, run->pending.items[i]);
        run->pending.items[i] = (qw_item){0};
    }
    free_pending(run);
    run->evidence = QW_NEEDS_NOTHING;
    if (p->config.single_call) p->phase = QW_PARSER_DONE;
}

/* Goes back to read the run as prose. No call starts before `end`. */
static void reject_run(qw_parser *p, size_t end) {
    free_pending(&p->run);
    qw_item_free(&p->call);
    p->run.after_reasoning = false;
    p->reread_bytes += qw_max(p->at, p->reader.at) - p->run.start;
    p->at = p->run.start;
    p->no_calls_before = qw_max(end, p->at + 1);
    p->phase = QW_READING_PROSE;
}

static void begin_call(qw_parser *p, qw_call_start start) {
    if (p->run.pending.count == 0) p->run.start = p->at;
    p->run.evidence = start.evidence;
    p->run.in_wrapper = start.wrapped;
    p->call = qw_call_begin();
    p->streams = false;
    qw_call_reader_free(&p->reader);
    /* A constraint only follows calls that start exactly as the template has it. */
    qw_str output = qw_buf_str(&p->output);
    bool is_checked = qw_str_ends(qw_str_slice(output, 0, start.body), "<tool_call>") &&
                      qw_str_starts(qw_str_from(output, start.body), "\n<function=");
    qw_call_reader_init(&p->reader, start.body, is_checked ? &p->checked : NULL);
    p->phase = QW_READING_CALL;
}

static qw_item *current_call(qw_parser *p) {
    return p->streams ? &p->reply->items.items[p->reply->items.count - 1] : &p->call;
}

/* Gives the call being read its id, and hands it over. */
static qw_item take_call(qw_parser *p) {
    qw_item call = p->call;
    p->call = (qw_item){0};
    qw_call_set_id(&call, qw_random_next(&p->config.id_seed));
    return call;
}

static bool may_deliver(const qw_parser *p, const qw_item *call) {
    if (!call->tool && p->run.evidence == QW_NEEDS_TURN_END) return false;
    bool is_unchecked = p->config.value_types && !p->reader.checked;
    if (is_unchecked && call->tool && call->tool->strict) return false;
    return qw_call_is_allowed(p->config.tools, call->tool);
}

static void end_call(qw_parser *p) {
    qw_call_complete(current_call(p));
    if (!p->streams) QW_PUSH(&p->run.pending, take_call(p));
    p->streams = false;
    p->run.after_json = p->reader.has_json;
    p->at = p->reader.at;
    p->phase = QW_AFTER_CALL;
    if (p->run.evidence == QW_NEEDS_NOTHING) accept_run(p);
}

/* The reply ends within a call, which is then left out or stays incomplete. */
static void break_off(qw_parser *p) {
    p->is_whole = false;
    p->phase = QW_PARSER_DONE;
}

static void fail_call(qw_parser *p, qw_call_state state) {
    bool is_unclosed = state == QW_CALL_UNCLOSED;
    bool is_cut = is_unclosed && p->output_state == QW_OUTPUT_CUT_OFF;
    if (p->streams || (is_cut && p->run.evidence != QW_NEEDS_TURN_END)) {
        break_off(p);
        return;
    }
    /* A call that was only quoted in part may have run over the real one. */
    bool rereads = is_unclosed && p->run.evidence != QW_NEEDS_NOTHING && may_reread(p);
    reject_run(p, rereads ? p->at + 1 : p->reader.at);
}

static bool read_call(qw_parser *p) {
    qw_output output = output_for_call(p, p->at);
    qw_call_state state = qw_call_read(&p->reader, &output, current_call(p));
    if (!p->streams && p->reader.early_bytes >= STREAM_AFTER_BYTES &&
        p->run.evidence == QW_NEEDS_NOTHING && may_deliver(p, &p->call)) {
        add_call_to_reply(p, take_call(p));
        p->streams = true;
    }
    if (state == QW_CALL_GOES_ON) return false;
    if (state == QW_CALL_UNCLOSED && output.state == QW_OUTPUT_ENDED_BY_MODEL && may_reread(p) &&
        qw_call_reader_fall_back(&p->reader))
        p->reread_bytes += output.text.size - p->reader.at;
    else if (state == QW_CALL_ENDED && !p->reader.has_conflict && may_deliver(p, current_call(p)))
        end_call(p);
    else
        fail_call(p, state);
    return true;
}

/* Drops a closing tag after a call, however often the model repeats it. */
static bool read_closing_tag(qw_parser *p, const qw_output *output, qw_match tag) {
    qw_str text = qw_utf8_trim(qw_str_slice(output->text, p->at, tag.end));
    bool closes_wrapper = qw_closes_wrapper(text);
    if (closes_wrapper && p->run.evidence == QW_NEEDS_CLOSING_LINE) {
        qw_answer ends_line = qw_match_pattern(output, tag.end, " \n").answer;
        if (ends_line == QW_MAYBE) return false;
        if (ends_line == QW_YES || tag.end == output->text.size) accept_run(p);
    }
    if (closes_wrapper) p->run.in_wrapper = p->run.after_json = false;
    p->run.after_reasoning |= p->in_reasoning && qw_str_starts(text, "</think");
    p->at = tag.end;
    return true;
}

/* Whether another call of the run follows. */
static qw_call_start find_next_call(const qw_parser *p) {
    if (p->run.after_reasoning) return (qw_call_start){QW_NO};
    qw_output output = output_for_call(p, p->at);
    qw_call_start next = {QW_NO};
    if (p->run.in_wrapper) {
        qw_match body = qw_match_function(&output, p->at);
        if (body.answer == QW_NO && p->run.after_json) body = qw_match_json_body(&output, p->at);
        next = (qw_call_start){body.answer, p->at, true};
    }
    if (next.answer == QW_NO)
        next = qw_find_call_start(&output, p->at, (qw_markdown_place){.starts_line = true});
    if (next.evidence < p->run.evidence) next.evidence = p->run.evidence;
    return next;
}

/* What may come between the last call and the end of the output. */
static qw_answer only_debris_remains(const qw_parser *p, const qw_output *output) {
    qw_answer ends =
        QW_MATCH_FIRST(output, p->at, "~$", "~<tool_call>~$", "~<tool_call>~</tool_call>~$").answer;
    if (ends != QW_NO || p->output_state != QW_OUTPUT_CUT_OFF) return ends;
    if (p->run.evidence != QW_NEEDS_NOTHING) return QW_NO;
    qw_str rest = qw_utf8_trim(qw_str_from(output->text, p->at));
    return qw_str_starts(rest, "<") && !memchr(rest.data, '>', rest.size) ? QW_YES : QW_NO;
}

static bool read_after_call(qw_parser *p) {
    qw_output output = whole_output(p);
    qw_match tag = qw_match_closing_tag(&output, p->at);
    if (tag.answer != QW_NO) return tag.answer == QW_YES && read_closing_tag(p, &output, tag);
    qw_call_start next = find_next_call(p);
    if (next.answer == QW_YES) begin_call(p, next);
    if (next.answer != QW_NO) return next.answer == QW_YES;
    qw_answer ends = only_debris_remains(p, &output);
    /* The model has gone on to make up the call's result. */
    if (ends == QW_NO && p->run.evidence != QW_NEEDS_TURN_END)
        ends = qw_match_pattern(&output, p->at, "~<tool_response>").answer;
    if (ends == QW_MAYBE) return false;
    if (ends == QW_YES) {
        accept_run(p);
        p->phase = QW_PARSER_DONE;
    } else if (p->run.pending.count > 0) {
        reject_run(p, p->at);
    } else {
        p->phase = QW_READING_PROSE;
    }
    return true;
}

/* --- Prose --- */

static qw_call_start find_call(const qw_parser *p, qw_markdown_place place) {
    /* A constraint does not follow calls in the reasoning. */
    if (!p->config.tools || p->doubtful_end.exists || p->at < p->no_calls_before ||
        (p->in_reasoning && (p->config.value_types || p->config.is_compact)))
        return (qw_call_start){QW_NO};
    qw_output output = output_for_call(p, p->at);
    qw_call_start start = qw_find_call_start(&output, p->at, place);
    if (p->in_reasoning && start.evidence < QW_NEEDS_TURN_END) start.evidence = QW_NEEDS_TURN_END;
    /* A constraint to one call ends the turn after an example too, so the end proves nothing. */
    bool end_is_forced = p->config.value_types && p->config.single_call;
    if ((p->in_quoted_wrapper && !start.wrapped) || (end_is_forced && place.context != QW_IN_PROSE))
        start.evidence = QW_IS_EXAMPLE;
    /* A compact call goes on from the text's last line, which may be a quotation. */
    if (p->config.is_compact && start.wrapped && !place.starts_line &&
        start.evidence == QW_IS_EXAMPLE)
        start.evidence = QW_NEEDS_TURN_END;
    return start;
}

/* At a '<'. */
static bool read_tag_in_prose(qw_parser *p) {
    qw_output output = whole_output(p);
    qw_markdown_place place = qw_markdown_next_place(&p->markdown);
    if (p->in_reasoning && p->at >= p->no_think_end_before) {
        qw_think_tag tag = qw_think_tag_in_reasoning(&p->think_tokens, &output, p->at, place);
        if (tag.role == QW_THINK_UNDECIDED) return false;
        if (tag.role != QW_THINK_TEXT) {
            take_think_tag(p, tag);
            return true;
        }
    }
    qw_call_start start = find_call(p, place);
    if (start.answer == QW_MAYBE) return false;
    if (start.answer == QW_YES && start.evidence != QW_IS_EXAMPLE) {
        begin_call(p, start);
        return true;
    }
    if (p->in_quoted_wrapper) {
        qw_answer closes = QW_MATCH_FIRST(&output, p->at, "</tool_call", "</function_call").answer;
        if (closes == QW_MAYBE) return false;
        p->in_quoted_wrapper = closes == QW_NO;
    }
    if (start.answer == QW_YES) {
        qw_markdown_begin_example(&p->markdown);
        p->in_quoted_wrapper |= start.wrapped;
    } else if (p->output_state == QW_OUTPUT_CUT_OFF && p->config.tools && !p->in_reasoning &&
               place.context == QW_IN_PROSE && qw_is_cut_call_start(&output, p->at)) {
        break_off(p);
        return true;
    }
    take_prose(p, p->at + 1);
    return true;
}

static bool read_prose(qw_parser *p) {
    if (p->at_section_start) return read_section_start(p);
    qw_str rest = qw_str_from(qw_buf_str(&p->output), p->at);
    if (rest.size == 0) {
        if (p->output_state == QW_OUTPUT_GROWS || !p->doubtful_end.exists) return false;
        settle_doubtful_end(p);
        return true;
    }
    if (rest.data[0] == '<') return read_tag_in_prose(p);
    const char *tag = memchr(rest.data, '<', rest.size);
    take_prose(p, p->at + (tag ? (size_t)(tag - rest.data) : rest.size));
    return true;
}

static void read_output(qw_parser *p) {
    for (bool more = true; more && !qw_parser_stopped(p);) {
        switch (p->phase) {
        case QW_READING_PROSE: more = read_prose(p); break;
        case QW_READING_CALL: more = read_call(p); break;
        case QW_AFTER_CALL: more = read_after_call(p); break;
        case QW_PARSER_DONE: more = false; break;
        }
    }
}

/* --- The interface --- */

void qw_parser_init(qw_parser *p, const qw_parser_config *config, qw_reply *reply) {
    *p = (qw_parser){
        .config = *config,
        .reply = reply,
        .reasoning = {.reply = reply, .kind = QW_ITEM_REASONING, .holds_space = true},
        .text = {.reply = reply,
                 .kind = QW_ITEM_TEXT,
                 .stops = config->stops,
                 .holds_space = config->tools != NULL},
        .at_section_start = config->has_think_tags && config->continued.size == 0,
        .is_whole = true,
    };
    if (config->thinking) begin_section(p, 0, true);
    qw_markdown_add(&p->markdown, config->continued);
}

void qw_parser_free(qw_parser *p) {
    qw_stop_filter_free(&p->reasoning);
    qw_stop_filter_free(&p->text);
    qw_buf_free(&p->output);
    qw_buf_free(&p->unfinished);
    qw_think_tokens_free(&p->think_tokens);
    free(p->checked.items);
    free_pending(&p->run);
    free(p->run.pending.items);
    qw_call_reader_free(&p->reader);
    qw_item_free(&p->call);
}

/* With `last`, a character that is cut off becomes U+FFFD. */
static void append(qw_parser *p, qw_str bytes, bool last) {
    size_t begin = p->output.size;
    qw_buf_append(&p->unfinished, bytes);
    qw_buf_drop_front(&p->unfinished,
                      qw_utf8_append_repaired(&p->output, qw_buf_str(&p->unfinished), last));
    size_t visible = qw_utf8_trim_end(qw_str_from(qw_buf_str(&p->output), begin)).size;
    if (visible > 0) p->visible_end = begin + visible;
}

/* The constraint has seen the output so far, while the parser may lag behind. */
static void copy_value_types(qw_parser *p) {
    const qw_value_types *types = p->config.value_types;
    for (size_t i = qw_max(p->checked.count, 1) - 1; types && i < types->count; i++) {
        if (i == p->checked.count) QW_PUSH(&p->checked, (qw_checked_value){p->output.size});
        p->checked.items[i].types = types->items[i];
    }
}

void qw_parser_feed(qw_parser *p, qw_str bytes) {
    append(p, bytes, false);
    copy_value_types(p);
    read_output(p);
}

void qw_parser_feed_think_end(qw_parser *p, bool binding) {
    append(p, QW_STR(""), true);
    qw_think_tokens_add(&p->think_tokens, qw_buf_str(&p->output), binding || p->config.is_compact);
    qw_parser_feed(p, QW_STR(QW_THINK_END));
}

void qw_parser_forbid_calls(qw_parser *p) {
    p->config.tools = NULL;
    p->config.has_think_tags = p->at_section_start = false;
}

void qw_parser_finish(qw_parser *p, bool by_model) {
    append(p, QW_STR(""), true);
    p->output_state = by_model ? QW_OUTPUT_ENDED_BY_MODEL : QW_OUTPUT_CUT_OFF;
    read_output(p);
    bool broke_off = !p->is_whole;
    qw_stop_filter_flush(&p->text, !broke_off);
    p->is_whole &= !p->in_reasoning;
    qw_reply *reply = p->reply;
    reply->finish = qw_parser_stopped(p)                 ? QW_FINISH_STOP_STRING
                    : !by_model || broke_off             ? QW_FINISH_LENGTH
                    : qw_reply_complete_calls(reply) > 0 ? QW_FINISH_TOOL_CALLS
                                                         : QW_FINISH_STOP;
}

bool qw_parser_has_answer(const qw_parser *p) {
    if (p->doubtful_end.exists) {
        qw_output output = whole_output(p);
        return p->visible_end > p->doubtful_end.end && p->at >= p->visible_end &&
               qw_think_tag_at_start(&output, p->doubtful_end.end, false).role == QW_THINK_TEXT;
    }
    if (p->in_reasoning)
        return p->phase == QW_AFTER_CALL && p->at >= p->visible_end && p->unfinished.size == 0;
    return !p->at_section_start && p->visible_end > p->answer_start;
}
