#include "grammar/json_matcher.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "grammar/cursor_query.h"

/* Bounds on the search for a way to finish an item or a key that may still repeat an earlier one.
 */
enum { MAX_SEARCH_BYTES = 100000, MAX_SEARCH_DEPTH = 512 };

/* --- Frames --- */

static const qw_form *form_of(const qw_json_matcher *m, const qw_frame *frame) {
    return &m->grammar->forms.items[frame->form];
}

/* Whether a member of the cursor's list or object can have this rule without nesting too deep. */
static bool has_room_for(const qw_json_matcher *m, const qw_cursor *c, qw_rule_id rule) {
    return c->depth + m->grammar->rules.items[rule].height <= QW_MAX_NESTING;
}

/* Updates a copy of a frame, and returns whether to keep it. */
typedef bool frame_fn(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte);

static inline bool filter(qw_json_matcher *m, qw_cursor *c, frame_fn *keeps, uint8_t byte) {
    qw_range from = c->frames;
    QW_RESERVE(&m->frames, m->frames.count + from.count);
    c->frames = (qw_range){(uint32_t)m->frames.count, 0};
    for (size_t i = 0; i < from.count; i++) {
        qw_frame frame = m->frames.items[from.first + i];
        if (keeps(m, c, &frame, byte)) m->frames.items[c->frames.first + c->frames.count++] = frame;
    }
    m->frames.count += c->frames.count;
    return c->frames.count > 0;
}

static bool awaits_stamped(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    qw_range forms = m->grammar->rules.items[frame->awaited].forms;
    for (size_t i = 0; i < forms.count; i++)
        if (m->stamps[m->grammar->ids.items[forms.first + i]] == m->stamp) return true;
    return false;
}

static bool allows_repeats(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    return !form_of(m, frame)->unique_items;
}

/* Returns to the outer frames that awaited one of the cursor's forms. `hash` is the value's. */
static bool end_value(qw_json_matcher *m, qw_cursor *c, uint64_t hash) {
    m->stamp++;
    for (size_t i = 0; i < c->frames.count; i++)
        m->stamps[m->frames.items[c->frames.first + i].form] = m->stamp;
    qw_level level = m->levels.items[c->outer];
    c->frames = level.frames;
    c->outer = level.outer;
    c->phase = QW_AFTER_VALUE;
    if (level.frames.count > 1 && !filter(m, c, awaits_stamped, 0)) return false;
    bool is_repeat = qw_uniqueness_end_value(&m->fingerprints, &c->uniqueness, hash);
    return !is_repeat || filter(m, c, allows_repeats, 0);
}

/* --- Strings and keys --- */

static bool narrow(const qw_json_matcher *m, const qw_cursor *c, qw_frame *frame, uint8_t byte) {
    frame->entries = qw_entries_narrow(m->grammar->entries.items, frame->entries, c->offset, byte);
    return frame->entries.count > 0;
}

/* Follows what the lexer has just taken through the frame's set of strings. */
static bool follow_string(const qw_json_matcher *m, const qw_cursor *c, qw_frame *frame) {
    qw_string_set set = qw_frame_strings(m, frame);
    if (c->lexer.state == QW_LEX_BETWEEN) {
        if (set.dfa) frame->state = qw_dfa_next(set.dfa, frame->state, c->lexer.code);
        return qw_string_may_fit(&set, frame->state, c->length);
    }
    qw_char_range ranges[QW_MAX_PENDING_RANGES];
    size_t count = qw_lexer_pending(&c->lexer, c->phase == QW_IN_JSON_KEY, ranges);
    for (size_t i = 0; i < count; i++)
        if (qw_string_may_take(&set, frame->state, c->length, ranges[i])) return true;
    return false;
}

static bool is_whole_string(const qw_json_matcher *m, const qw_cursor *c, const qw_frame *frame) {
    qw_string_set set = qw_frame_strings(m, frame);
    return qw_string_fits(&set, frame->state, c->length);
}

/* Takes a byte of a string or a key, but not its closing quote. */
static bool take_in_text(qw_json_matcher *m, qw_cursor *c, frame_fn *keeps, uint8_t byte) {
    bool was_escaped = c->lexer.state >= QW_LEX_ESCAPE;
    if (!qw_lexer_take(&c->lexer, byte)) return false;
    c->length += c->lexer.state == QW_LEX_BETWEEN;
    c->is_free = c->is_listed = false;
    if (!filter(m, c, keeps, byte)) return false;
    c->offset++;
    uint8_t decoded[4] = {byte};
    size_t size = c->lexer.state < QW_LEX_ESCAPE;
    if (size > 0 && was_escaped)
        size = (size_t)utf8proc_encode_char((utf8proc_int32_t)c->lexer.code, decoded);
    for (size_t i = 0; i < size; i++) {
        if (c->phase == QW_IN_JSON_STRING)
            qw_uniqueness_add_string_byte(&m->fingerprints, &c->uniqueness, decoded[i]);
        else
            qw_uniqueness_add_key_byte(&m->fingerprints, &c->uniqueness, decoded[i], c->is_free,
                                       c->is_listed);
    }
    return true;
}

static bool takes_string_byte(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    bool is_listed = frame->strings == QW_LITERALS;
    if (!(is_listed ? narrow(m, c, frame, byte) : follow_string(m, c, frame))) return false;
    *(is_listed ? &c->is_listed : &c->is_free) = true;
    return true;
}

static bool takes_opening_quote(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    if (frame->strings == QW_LITERALS) return takes_string_byte(m, c, frame, byte);
    c->is_free = true;
    return true;
}

static bool takes_closing_quote(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    return frame->strings == QW_LITERALS ? narrow(m, c, frame, byte) : is_whole_string(m, c, frame);
}

static bool is_closing_quote(const qw_cursor *c, uint8_t byte) {
    return byte == '"' && c->lexer.state == QW_LEX_BETWEEN;
}

static bool take_in_string(qw_json_matcher *m, qw_cursor *c, uint8_t byte) {
    if (!is_closing_quote(c, byte)) return take_in_text(m, c, takes_string_byte, byte);
    return filter(m, c, takes_closing_quote, byte) && end_value(m, c, c->uniqueness.text);
}

/* --- Numbers, true, false and null --- */

static bool takes_scalar_byte(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    const qw_form *form = form_of(m, frame);
    if (form->kind == QW_LITERALS) return narrow(m, c, frame, byte);
    return c->is_free && qw_numeral_may_fit(&c->numeral, &form->bounds);
}

static bool take_in_scalar(qw_json_matcher *m, qw_cursor *c, uint8_t byte) {
    c->is_free = c->is_free && qw_numeral_add(&c->numeral, byte);
    bool alive = filter(m, c, takes_scalar_byte, byte);
    c->offset++;
    return alive;
}

static bool is_whole_scalar(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    const qw_form *form = form_of(m, frame);
    if (form->kind == QW_NUMBERS) return qw_numeral_fits(&c->numeral, &form->bounds);
    return m->grammar->entries.items[frame->entries.first].spelling.size == c->offset;
}

/* Equal numbers have equal hashes, however they are spelled. */
static uint64_t scalar_hash(const qw_json_matcher *m, const qw_cursor *c) {
    const qw_frame *frame = &m->frames.items[c->frames.first];
    const qw_entry *literal = &m->grammar->entries.items[frame->entries.first];
    bool is_literal = form_of(m, frame)->kind == QW_LITERALS;
    if (is_literal && !qw_json_is_number(literal->value)) return (uint8_t)literal->spelling.data[0];
    double value =
        is_literal ? json_object_get_double(literal->value) : qw_numeral_value(&c->numeral);
    uint64_t bits = 0;
    if (value != 0) memcpy(&bits, &value, sizeof bits);
    return bits;
}

static bool end_scalar(qw_json_matcher *m, qw_cursor *c) {
    return filter(m, c, is_whole_scalar, 0) &&
           end_value(m, c, c->numeral.is_exact ? scalar_hash(m, c) : 0);
}

/* --- Objects --- */

/* An optional property must leave room for the required ones that are still missing. */
static bool has_room_for_optional(const qw_form *object, const qw_frame *frame) {
    return (size_t)frame->count + object->required - frame->required < object->most;
}

static bool is_available(const qw_json_matcher *m, const qw_cursor *c, const qw_frame *frame,
                         uint32_t index) {
    const qw_entry *entry = &m->grammar->entries.items[index];
    size_t bit = index - form_of(m, frame)->entries.first;
    if (frame->seen && (m->bits.items[frame->seen + bit / 64] >> bit % 64 & 1)) return false;
    /* Within uniqueItems a fixed order keeps the search from trying every permutation. */
    bool ordered = c->ordered || c->uniqueness.container.in_unique;
    if (entry->required ? ordered && entry->rank != frame->required
                        : !has_room_for_optional(form_of(m, frame), frame))
        return false;
    return has_room_for(m, c, entry->rule);
}

static bool has_available_entry(const qw_json_matcher *m, const qw_cursor *c,
                                const qw_frame *frame) {
    for (uint32_t i = 0; i < frame->entries.count; i++)
        if (is_available(m, c, frame, frame->entries.first + i)) return true;
    return false;
}

/* Each frame becomes one for its entries and one for each of its wildcards. Leaving some out where
 * there are too many only narrows what can be written. */
static bool expect_key(qw_json_matcher *m, qw_cursor *c) {
    qw_range from = c->frames;
    size_t first = m->frames.count;
    c->is_free = false;
    for (size_t i = 0; i < from.count; i++) {
        qw_frame frame = m->frames.items[from.first + i];
        const qw_form *object = form_of(m, &frame);
        frame.entries = object->entries;
        frame.strings = QW_LITERALS;
        frame.state = QW_DFA_START;
        if (has_available_entry(m, c, &frame)) QW_PUSH(&m->frames, frame);
        for (size_t w = 0; w < object->wildcards.count && has_room_for_optional(object, &frame) &&
                           m->frames.count - first < QW_MAX_ALTERNATIVES;
             w++) {
            const qw_wildcard *wildcard = &m->grammar->wildcards.items[object->wildcards.first + w];
            if (!qw_wildcard_is_offered(object, wildcard) || !has_room_for(m, c, wildcard->rule))
                continue;
            frame.strings = wildcard->keys;
            frame.awaited = wildcard->rule;
            QW_PUSH(&m->frames, frame);
            c->is_free = true;
        }
    }
    c->frames = (qw_range){(uint32_t)first, (uint32_t)(m->frames.count - first)};
    c->phase = QW_AT_NEXT_KEY;
    c->offset = 1;
    c->length = 0;
    c->is_listed = true;
    qw_uniqueness_begin_key(&c->uniqueness, c->is_free);
    return c->frames.count > 0;
}

/* An undeclared key may use only the short escapes. With others it could spell a declared key. */
static bool takes_key_byte(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    c->is_listed |= narrow(m, c, frame, byte);
    if (frame->strings == QW_LITERALS) return has_available_entry(m, c, frame);
    if (c->lexer.state >= QW_LEX_HEX || !follow_string(m, c, frame)) return false;
    c->is_free = true;
    return true;
}

/* A copy in `to` of the frame's set of properties. */
static uint32_t copy_seen(qw_json_matcher *to, const qw_json_matcher *from, const qw_frame *frame) {
    size_t size = qw_div_up(form_of(from, frame)->entries.count, 64);
    size_t at = qw_max(to->bits.count, 1);
    QW_RESERVE(&to->bits, at + size);
    to->bits.count = at + size;
    for (size_t i = 0; i < size; i++)
        to->bits.items[at + i] = frame->seen ? from->bits.items[frame->seen + i] : 0;
    return (uint32_t)at;
}

/* Keeps one frame of each form. */
static bool takes_whole_key(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    bool is_declared = narrow(m, c, frame, byte);
    if (m->stamps[frame->form] == m->stamp || is_declared != (frame->strings == QW_LITERALS))
        return false;
    if (is_declared ? !is_available(m, c, frame, frame->entries.first)
                    : !c->is_free || !is_whole_string(m, c, frame))
        return false;
    m->stamps[frame->form] = m->stamp;
    frame->count++;
    if (!is_declared) return true;
    const qw_entry *entry = &m->grammar->entries.items[frame->entries.first];
    size_t bit = frame->entries.first - form_of(m, frame)->entries.first;
    frame->seen = copy_seen(m, m, frame);
    m->bits.items[frame->seen + bit / 64] |= (uint64_t)1 << bit % 64;
    frame->required += entry->required;
    frame->awaited = entry->rule;
    return true;
}

static bool take_in_key(qw_json_matcher *m, qw_cursor *c, uint8_t byte) {
    if (byte == '/' && c->lexer.state == QW_LEX_ESCAPE) return false;
    if (!is_closing_quote(c, byte)) return take_in_text(m, c, takes_key_byte, byte);
    if (qw_uniqueness_end_key(&m->fingerprints, &c->uniqueness, c->is_free)) c->is_free = false;
    c->phase = QW_AT_COLON;
    m->stamp++;
    return filter(m, c, takes_whole_key, byte);
}

/* --- Values --- */

static bool takes_an_item(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    const qw_form *form = form_of(m, frame);
    frame->awaited = qw_item_rule(m->grammar, form, frame->count);
    return frame->count++ < form->most && has_room_for(m, c, frame->awaited);
}

static bool expect_item(qw_json_matcher *m, qw_cursor *c) {
    c->phase = QW_AT_VALUE;
    qw_uniqueness_begin_item(&c->uniqueness);
    return filter(m, c, takes_an_item, 0);
}

static bool has_enough(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    const qw_form *form = form_of(m, frame);
    return frame->count >= form->least && frame->required == form->required;
}

static bool end_compound(qw_json_matcher *m, qw_cursor *c, bool is_list) {
    c->depth--;
    return filter(m, c, has_enough, 0) &&
           end_value(m, c, qw_uniqueness_close(&m->fingerprints, &c->uniqueness, is_list));
}

/* Gives the cursor a frame for each awaited form of this kind, up to QW_MAX_ALTERNATIVES. Returns
 * whether one of them has uniqueItems. */
static bool gather(qw_json_matcher *m, qw_cursor *c, qw_form_kind kind) {
    const qw_grammar *g = m->grammar;
    qw_range outer = c->frames;
    QW_PUSH(&m->levels, (qw_level){outer, c->outer});
    c->outer = (uint32_t)m->levels.count - 1;
    c->frames = (qw_range){(uint32_t)m->frames.count, 0};
    bool has_unique = false;
    m->stamp++;
    for (size_t i = 0; i < outer.count; i++) {
        qw_range forms = g->rules.items[m->frames.items[outer.first + i].awaited].forms;
        for (size_t f = 0; f < forms.count && c->frames.count < QW_MAX_ALTERNATIVES; f++) {
            qw_form_id id = g->ids.items[forms.first + f];
            const qw_form *form = &g->forms.items[id];
            bool suits = form->kind == kind || (form->kind == QW_LITERALS && kind < QW_LISTS);
            if (!suits || m->stamps[id] == m->stamp || c->depth + form->height > QW_MAX_NESTING)
                continue;
            m->stamps[id] = m->stamp;
            QW_PUSH(&m->frames, (qw_frame){id, .entries = form->entries, .state = QW_DFA_START,
                                           .strings = form->kind == QW_STRINGS ? id : QW_LITERALS});
            c->frames.count++;
            has_unique |= form->unique_items;
        }
    }
    return has_unique;
}

static bool begin_string(qw_json_matcher *m, qw_cursor *c) {
    gather(m, c, QW_STRINGS);
    c->phase = QW_IN_JSON_STRING;
    c->is_free = c->is_listed = false;
    qw_uniqueness_begin_string(&c->uniqueness);
    bool alive = filter(m, c, takes_opening_quote, '"');
    c->offset++;
    return alive;
}

static bool begin_value(qw_json_matcher *m, qw_cursor *c, uint8_t byte) {
    if (byte == '{' || byte == '[') {
        bool is_unique = gather(m, c, byte == '{' ? QW_OBJECTS : QW_LISTS);
        qw_uniqueness_open(&m->fingerprints, &c->uniqueness, is_unique);
        c->phase = byte == '{' ? QW_AT_FIRST_KEY : QW_AT_FIRST_ITEM;
        c->depth++;
        return c->frames.count > 0;
    }
    c->offset = c->length = 0;
    if (byte == '"') return begin_string(m, c);
    if (!byte || !strchr("-0123456789tfn", byte)) return false;
    gather(m, c, QW_NUMBERS);
    c->phase = QW_IN_JSON_SCALAR;
    c->numeral = (qw_numeral){.is_exact = c->uniqueness.container.in_unique};
    c->is_free = true;
    return take_in_scalar(m, c, byte);
}

static bool take_after_value(qw_json_matcher *m, qw_cursor *c, uint8_t byte) {
    if (c->depth == 0) return false;
    bool in_list = form_of(m, &m->frames.items[c->frames.first])->kind == QW_LISTS;
    if (byte == (in_list ? ']' : '}')) return end_compound(m, c, in_list);
    return byte == ',' && (in_list ? expect_item(m, c) : expect_key(m, c));
}

static bool is_space(uint8_t byte) {
    return byte == ' ' || byte == '\n' || byte == '\t';
}

static bool take_space(qw_cursor *c, uint8_t byte) {
    if (byte == '\n' && c->broke_line) return false;
    c->broke_line |= byte == '\n';
    return c->depth > 0 && ++c->space <= QW_MAX_SPACE;
}

static bool take(qw_json_matcher *m, qw_cursor *c, uint8_t byte) {
    if (c->phase == QW_IN_JSON_STRING) return take_in_string(m, c, byte);
    if (c->phase == QW_IN_JSON_KEY) return take_in_key(m, c, byte);
    if (c->phase == QW_IN_JSON_SCALAR) {
        if (!is_space(byte) && byte != ',' && byte != ']' && byte != '}')
            return take_in_scalar(m, c, byte);
        if (!end_scalar(m, c)) return false;
    }
    if (c->phase == QW_DEAD) return false;
    if (is_space(byte)) return take_space(c, byte);
    c->space = 0;
    c->broke_line = false;
    switch (c->phase) {
    case QW_AT_VALUE: return begin_value(m, c, byte);
    case QW_AT_FIRST_ITEM:
        if (byte == ']') return end_compound(m, c, true);
        return expect_item(m, c) && begin_value(m, c, byte);
    case QW_AT_FIRST_KEY:
        if (byte == '}') return end_compound(m, c, false);
        return byte == '"' && expect_key(m, c) && take(m, c, byte);
    case QW_AT_NEXT_KEY: c->phase = QW_IN_JSON_KEY; return byte == '"';
    case QW_AT_COLON: c->phase = QW_AT_VALUE; return byte == ':';
    default: return take_after_value(m, c, byte);
    }
}

/* --- Finishing what is in doubt --- */

/* Whether some bytes lead from the cursor to where its item or key is known to be new. The search
 * only follows the prefixes of earlier items, so it mostly ends at the first byte. The order is
 * fixed: a way that was found within the bounds is found again from each position along it. */
static bool can_resolve_doubt(qw_json_matcher *m, const qw_cursor *c, size_t depth, size_t *tried) {
    qw_matcher_mark mark = qw_json_matcher_mark(m);
    uint8_t bytes[256];
    size_t count = qw_cursor_candidates(m, c, bytes);
    size_t in_doubt = 0; /* The bytes that were taken move to the front. */
    bool found = false;
    *tried += (count + (qw_cursor_is_in_text(c) ? 32 : 0)) * c->frames.count;
    for (size_t i = 0; i < count && !found; i++) {
        qw_cursor next = *c;
        if (take(m, &next, bytes[i])) {
            found = !qw_uniqueness_in_doubt(&next.uniqueness);
            bytes[in_doubt++] = bytes[i];
        }
        qw_json_matcher_rewind(m, mark);
    }
    for (size_t i = 0;
         i < in_doubt && !found && depth < MAX_SEARCH_DEPTH && *tried < MAX_SEARCH_BYTES; i++) {
        qw_cursor next = *c;
        found = take(m, &next, bytes[i]) && can_resolve_doubt(m, &next, depth + 1, tried);
        qw_json_matcher_rewind(m, mark);
    }
    return found;
}

/* --- Cursors --- */

static bool kill_unless(qw_cursor *c, bool alive) {
    if (!alive) c->phase = QW_DEAD;
    return alive;
}

qw_cursor qw_cursor_start(qw_json_matcher *m, qw_rule_id rule, bool ordered, size_t document) {
    QW_PUSH(&m->frames, (qw_frame){.awaited = rule});
    return (qw_cursor){qw_uniqueness_start(document), .frames = {(uint32_t)m->frames.count - 1, 1},
                       .phase = QW_AT_VALUE, .ordered = ordered};
}

bool qw_cursor_take(qw_json_matcher *m, qw_cursor *c, uint8_t byte) {
    bool changes_nothing = c->phase <= QW_AFTER_VALUE && is_space(byte);
    size_t tried = 0;
    return kill_unless(c, take(m, c, byte) &&
                              (changes_nothing || !qw_uniqueness_in_doubt(&c->uniqueness) ||
                               can_resolve_doubt(m, c, 0, &tried)));
}

bool qw_cursor_take_text(qw_json_matcher *m, qw_cursor *c, const char *text) {
    while (*text && qw_cursor_take(m, c, (uint8_t)*text)) text++;
    return c->phase != QW_DEAD;
}

bool qw_cursor_take_content(qw_json_matcher *m, qw_cursor *c, uint8_t byte) {
    if (byte >= 0x20 && byte != '"' && byte != '\\') return qw_cursor_take(m, c, byte);
    if (c->phase == QW_DEAD) return false;
    qw_buf_truncate(&m->escaped, 0);
    qw_json_escape(&m->escaped, (qw_str){(const char *)&byte, 1});
    return qw_cursor_take_text(m, c, m->escaped.data);
}

bool qw_cursor_end_value(qw_json_matcher *m, qw_cursor *c, size_t depth) {
    if (c->phase == QW_IN_JSON_SCALAR && !end_scalar(m, c)) c->phase = QW_DEAD;
    return kill_unless(c, c->phase == QW_AFTER_VALUE && c->depth == depth);
}

/* --- Memory --- */

void qw_json_matcher_init(qw_json_matcher *m, const qw_grammar *grammar) {
    *m = (qw_json_matcher){grammar, .stamps = qw_alloc(grammar->forms.count, sizeof *m->stamps)};
    QW_PUSH(&m->levels, (qw_level){0}); /* Stands for none. */
}

static qw_level copy_level(qw_json_matcher *to, const qw_json_matcher *from, qw_level level) {
    if (level.outer) {
        qw_level outer = copy_level(to, from, from->levels.items[level.outer]);
        QW_PUSH(&to->levels, outer);
        level.outer = (uint32_t)to->levels.count - 1;
    }
    qw_range frames = {(uint32_t)to->frames.count, level.frames.count};
    for (size_t i = 0; i < frames.count; i++) {
        qw_frame frame = from->frames.items[level.frames.first + i];
        if (frame.seen) frame.seen = copy_seen(to, from, &frame);
        QW_PUSH(&to->frames, frame);
    }
    return (qw_level){frames, level.outer};
}

static void compact(qw_json_matcher *m, qw_cursor *const *cursors, size_t count) {
    enum { SLACK = 256 };
    if (m->frames.count + m->bits.count < 2 * m->compacted + SLACK) return;
    qw_json_matcher old = *m;
    *m = (qw_json_matcher){old.grammar, .fingerprints = old.fingerprints, .stamps = old.stamps,
                           .stamp = old.stamp};
    old.fingerprints = (qw_uniqueness_store){0};
    old.stamps = NULL;
    QW_PUSH(&m->levels, (qw_level){0});
    for (size_t i = 0; i < count; i++) {
        qw_cursor *c = cursors[i];
        if (c->phase == QW_DEAD) continue;
        qw_level level = copy_level(m, &old, (qw_level){c->frames, c->outer});
        c->frames = level.frames;
        c->outer = level.outer;
    }
    m->compacted = m->frames.count + m->bits.count;
    qw_json_matcher_free(&old);
}

void qw_json_matcher_commit(qw_json_matcher *m, qw_cursor *const *cursors, size_t count) {
    assert(count <= QW_MAX_KEPT_CURSORS);
    qw_uniqueness *alive[QW_MAX_KEPT_CURSORS];
    size_t alive_count = 0;
    for (size_t i = 0; i < count; i++)
        if (cursors[i]->phase != QW_DEAD) alive[alive_count++] = &cursors[i]->uniqueness;
    qw_uniqueness_commit(&m->fingerprints, alive, alive_count);
    compact(m, cursors, count);
}

void qw_json_matcher_free(qw_json_matcher *m) {
    qw_uniqueness_store_free(&m->fingerprints);
    free(m->frames.items);
    free(m->levels.items);
    free(m->bits.items);
    free(m->stamps);
    qw_buf_free(&m->escaped);
}
