#include "grammar/json_matcher.h"

#include <stdlib.h>

/* Space may come in the phases up to AFTER_VALUE. */
enum { DEAD, VALUE, FIRST_ITEM, FIRST_KEY, NEXT_KEY, COLON, AFTER_VALUE, KEY, STRING, SCALAR };

/* Within a string. */
enum { PLAIN, CONTINUATION, ESCAPE, HEX, PAIR_SLASH, PAIR_U, PAIR_HEX };

/* --- Frames --- */

static const qw_form *form_of(const qw_json_matcher *m, const qw_frame *frame) {
    return &m->grammar->forms.items[frame->form];
}

/* Whether a member of the cursor's list or object can have this rule without nesting too deep. */
static bool has_room_for(const qw_json_matcher *m, const qw_cursor *c, qw_rule_id rule) {
    return c->depth + m->grammar->rules.items[rule].height <= QW_MAX_NESTING;
}

/* Says whether the frame goes on, and changes it to how. */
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

/* Returns to the frames that awaited a form for which `fits` holds. */
static bool end_value(qw_json_matcher *m, qw_cursor *c, frame_fn *fits) {
    if (!filter(m, c, fits, 0)) return false;
    m->stamp++;
    for (size_t i = 0; i < c->frames.count; i++)
        m->stamps[m->frames.items[c->frames.first + i].form] = m->stamp;
    qw_level level = m->levels.items[c->outer];
    c->frames = level.frames;
    c->outer = level.outer;
    c->phase = AFTER_VALUE;
    return level.frames.count == 1 || filter(m, c, awaits_stamped, 0);
}

/* --- Strings --- */

static bool begin_character(qw_cursor *c, uint8_t byte) {
    if (++c->length > c->room) c->is_free = false;
    if (byte == '\\') c->lexer = ESCAPE;
    if (byte < 0x80) return byte >= 0x20;
    c->lexer = CONTINUATION;
    c->missing = byte >= 0xf0 ? 3 : byte >= 0xe0 ? 2 : 1;
    /* These leave out overlong forms, surrogates and what lies beyond Unicode. */
    c->low = byte == 0xe0 ? 0xa0 : byte == 0xf0 ? 0x90 : 0x80;
    c->high = byte == 0xed ? 0x9f : byte == 0xf4 ? 0x8f : 0xbf;
    return byte >= 0xc2 && byte <= 0xf4;
}

/* Surrogates only come in pairs. */
static bool lex_hex(qw_cursor *c, uint8_t byte) {
    unsigned letter = (byte | 0x20U) - 'a';
    unsigned digit = byte >= '0' && byte <= '9' ? byte - (unsigned)'0'
                     : letter < 6               ? letter + 10
                                                : 16;
    if (digit == 16) return false;
    c->unit = (uint16_t)((unsigned)c->unit << 4 | digit);
    c->missing--;
    bool second = c->lexer == PAIR_HEX;
    if (c->missing == 3) return !second || digit == 0xd;
    if (c->missing == 2) return second == (c->unit >= 0xdc && c->unit <= 0xdf);
    if (c->missing == 0) c->lexer = c->unit >= 0xd800 && c->unit < 0xdc00 ? PAIR_SLASH : PLAIN;
    return true;
}

/* Takes any byte of a string but its quotes. */
static bool lex(qw_cursor *c, uint8_t byte) {
    switch (c->lexer) {
    case PLAIN: return begin_character(c, byte);
    case CONTINUATION:
        if (byte < c->low || byte > c->high) return false;
        c->low = 0x80;
        c->high = 0xbf;
        if (--c->missing == 0) c->lexer = PLAIN;
        return true;
    case ESCAPE:
        /* A key has one spelling, or it could pass for another than the declared one that it is. */
        if (c->phase == KEY && (byte == 'u' || byte == '/')) c->is_free = false;
        c->lexer = byte == 'u' ? HEX : PLAIN;
        c->missing = 4;
        c->unit = 0;
        return byte && strchr("\"\\/bfnrtu", byte);
    case PAIR_SLASH: c->lexer = PAIR_U; return byte == '\\';
    case PAIR_U:
        c->lexer = PAIR_HEX;
        c->missing = 4;
        c->unit = 0;
        return byte == 'u';
    default: return lex_hex(c, byte);
    }
}

/* --- Scalars --- */

static bool narrow(const qw_json_matcher *m, const qw_cursor *c, qw_frame *frame, uint8_t byte) {
    frame->words = qw_words_narrow(m->grammar->words.items, frame->words, c->offset, byte);
    return frame->words.count > 0;
}

static bool takes_scalar_byte(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    const qw_form *form = form_of(m, frame);
    if (form->kind == QW_STRINGS) return c->is_free;
    if (form->kind == QW_NUMBERS)
        return c->is_free && qw_numeral_may_fit(&c->numeral, &form->bounds);
    if (!narrow(m, c, frame, byte)) return false;
    c->is_listed = true;
    return true;
}

static bool add_scalar_byte(qw_json_matcher *m, qw_cursor *c, uint8_t byte) {
    c->is_listed = false;
    bool alive = filter(m, c, takes_scalar_byte, byte);
    c->offset++;
    return alive;
}

static bool is_whole_scalar(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    const qw_form *form = form_of(m, frame);
    if (form->kind == QW_STRINGS) return c->length >= form->least && c->length <= form->most;
    if (form->kind == QW_NUMBERS) return qw_numeral_fits(&c->numeral, &form->bounds);
    return m->grammar->words.items[frame->words.first].spelling.size == c->offset;
}

static bool take_in_string(qw_json_matcher *m, qw_cursor *c, uint8_t byte) {
    if (byte == '"' && c->lexer == PLAIN)
        return add_scalar_byte(m, c, byte) && end_value(m, c, is_whole_scalar);
    if (!lex(c, byte)) return false;
    return c->is_listed ? add_scalar_byte(m, c, byte) : c->is_free;
}

static bool take_in_scalar(qw_json_matcher *m, qw_cursor *c, uint8_t byte) {
    c->is_free = c->is_free && qw_numeral_add(&c->numeral, byte);
    return add_scalar_byte(m, c, byte);
}

/* --- Objects and lists --- */

static bool is_available(const qw_json_matcher *m, const qw_cursor *c, const qw_frame *frame,
                         uint32_t index) {
    const qw_word *word = &m->grammar->words.items[index];
    size_t bit = index - form_of(m, frame)->words.first;
    if (frame->seen && (m->bits.items[frame->seen + bit / 64] >> bit % 64 & 1)) return false;
    if (c->ordered && word->required && word->rank != frame->count) return false;
    return has_room_for(m, c, word->rule);
}

static bool takes_other_keys(const qw_json_matcher *m, const qw_cursor *c, const qw_frame *frame) {
    const qw_form *form = form_of(m, frame);
    return c->is_free && (form->invites || !form->declares) && has_room_for(m, c, form->rest);
}

static bool may_become_key(qw_json_matcher *m, qw_cursor *c, qw_frame *frame) {
    c->is_listed |= frame->words.count > 0;
    if (takes_other_keys(m, c, frame)) {
        c->room = QW_UNBOUNDED;
        return true;
    }
    for (uint32_t i = 0; i < frame->words.count; i++)
        if (is_available(m, c, frame, frame->words.first + i)) return true;
    return false;
}

static bool takes_a_key(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    frame->words = form_of(m, frame)->words;
    return may_become_key(m, c, frame);
}

static bool expect_key(qw_json_matcher *m, qw_cursor *c) {
    c->phase = NEXT_KEY;
    c->offset = 1;
    c->length = c->room = 0;
    c->is_free = true;
    c->is_listed = false;
    return filter(m, c, takes_a_key, 0);
}

static bool takes_key_byte(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    narrow(m, c, frame, byte);
    return may_become_key(m, c, frame);
}

/* A copy in `to` of the frame's set of properties. */
static uint32_t copy_seen(qw_json_matcher *to, const qw_json_matcher *from, const qw_frame *frame) {
    size_t size = qw_div_up(form_of(from, frame)->words.count, 64);
    size_t at = qw_max(to->bits.count, 1);
    QW_RESERVE(&to->bits, at + size);
    to->bits.count = at + size;
    for (size_t i = 0; i < size; i++)
        to->bits.items[at + i] = frame->seen ? from->bits.items[frame->seen + i] : 0;
    return (uint32_t)at;
}

static bool takes_whole_key(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    const qw_form *form = form_of(m, frame);
    frame->awaited = form->rest;
    if (!narrow(m, c, frame, byte)) return takes_other_keys(m, c, frame);
    if (!is_available(m, c, frame, frame->words.first)) return false;
    const qw_word *word = &m->grammar->words.items[frame->words.first];
    size_t bit = frame->words.first - form->words.first;
    frame->seen = copy_seen(m, m, frame);
    m->bits.items[frame->seen + bit / 64] |= (uint64_t)1 << bit % 64;
    frame->count += word->required;
    frame->awaited = word->rule;
    return true;
}

static bool take_in_key(qw_json_matcher *m, qw_cursor *c, uint8_t byte) {
    if (byte == '"' && c->lexer == PLAIN) {
        c->phase = COLON;
        return filter(m, c, takes_whole_key, byte);
    }
    if (!lex(c, byte)) return false;
    if (!c->is_listed) return c->is_free;
    c->is_listed = false;
    c->room = 0;
    bool alive = filter(m, c, takes_key_byte, byte);
    c->offset++;
    return alive;
}

static bool takes_an_item(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    const qw_form *form = form_of(m, frame);
    frame->awaited = qw_item_rule(m->grammar, form, frame->count);
    return frame->count++ < form->most && has_room_for(m, c, frame->awaited);
}

static bool has_enough(qw_json_matcher *m, qw_cursor *c, qw_frame *frame, uint8_t byte) {
    return frame->count >= form_of(m, frame)->least;
}

static bool end_compound(qw_json_matcher *m, qw_cursor *c) {
    c->depth--;
    return end_value(m, c, has_enough);
}

/* --- Values --- */

/* Gives the cursor a frame for each form of this kind that is awaited. Leaving some out where there
 * are too many only narrows what can be written. */
static void gather(qw_json_matcher *m, qw_cursor *c, qw_form_kind kind) {
    const qw_grammar *g = m->grammar;
    qw_range outer = c->frames;
    QW_PUSH(&m->levels, (qw_level){outer, c->outer});
    c->outer = (uint32_t)m->levels.count - 1;
    c->frames = (qw_range){(uint32_t)m->frames.count, 0};
    c->room = 0;
    m->stamp++;
    for (size_t i = 0; i < outer.count; i++) {
        qw_range forms = g->rules.items[m->frames.items[outer.first + i].awaited].forms;
        for (size_t f = 0; f < forms.count && c->frames.count < QW_MAX_ALTERNATIVES; f++) {
            uint32_t id = g->ids.items[forms.first + f];
            const qw_form *form = &g->forms.items[id];
            bool suits = form->kind == kind || (form->kind == QW_LITERALS && kind < QW_LISTS);
            if (!suits || m->stamps[id] == m->stamp || c->depth + form->height > QW_MAX_NESTING)
                continue;
            m->stamps[id] = m->stamp;
            QW_PUSH(&m->frames, (qw_frame){id, .words = form->words});
            c->frames.count++;
            if (form->kind == QW_STRINGS && form->most > c->room) c->room = form->most;
        }
    }
}

static bool begin_value(qw_json_matcher *m, qw_cursor *c, uint8_t byte) {
    if (byte == '{' || byte == '[') {
        gather(m, c, byte == '{' ? QW_OBJECTS : QW_LISTS);
        c->phase = byte == '{' ? FIRST_KEY : FIRST_ITEM;
        c->depth++;
        return c->frames.count > 0;
    }
    if (!byte || !strchr("\"-0123456789tfn", byte)) return false;
    gather(m, c, byte == '"' ? QW_STRINGS : QW_NUMBERS);
    c->phase = byte == '"' ? STRING : SCALAR;
    c->offset = c->length = 0;
    c->numeral = (qw_numeral){0};
    c->is_free = true;
    return byte == '"' ? add_scalar_byte(m, c, byte) : take_in_scalar(m, c, byte);
}

static bool take_after_value(qw_json_matcher *m, qw_cursor *c, uint8_t byte) {
    if (c->depth == 0) return false;
    bool in_list = form_of(m, &m->frames.items[c->frames.first])->kind == QW_LISTS;
    if (byte == (in_list ? ']' : '}')) return end_compound(m, c);
    if (byte != ',') return false;
    c->phase = VALUE;
    return in_list ? filter(m, c, takes_an_item, 0) : expect_key(m, c);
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
    if (c->phase == STRING) return take_in_string(m, c, byte);
    if (c->phase == KEY) return take_in_key(m, c, byte);
    if (c->phase == SCALAR) {
        if (!is_space(byte) && byte != ',' && byte != ']' && byte != '}')
            return take_in_scalar(m, c, byte);
        if (!end_value(m, c, is_whole_scalar)) return false;
    }
    if (c->phase == DEAD) return false;
    if (is_space(byte)) return take_space(c, byte);
    c->space = 0;
    c->broke_line = false;
    switch (c->phase) {
    case VALUE: return begin_value(m, c, byte);
    case FIRST_ITEM:
        if (byte == ']') return end_compound(m, c);
        return filter(m, c, takes_an_item, 0) && begin_value(m, c, byte);
    case FIRST_KEY:
        if (byte == '}') return end_compound(m, c);
        return byte == '"' && expect_key(m, c) && take(m, c, byte);
    case NEXT_KEY: c->phase = KEY; return byte == '"';
    case COLON: c->phase = VALUE; return byte == ':';
    default: return take_after_value(m, c, byte);
    }
}

static bool kill_unless(qw_cursor *c, bool alive) {
    if (!alive) c->phase = DEAD;
    return alive;
}

qw_cursor qw_cursor_start(qw_json_matcher *m, qw_rule_id rule, bool ordered) {
    QW_PUSH(&m->frames, (qw_frame){.awaited = rule});
    return (qw_cursor){
        .frames = {(uint32_t)m->frames.count - 1, 1}, .phase = VALUE, .ordered = ordered};
}

bool qw_cursor_take(qw_json_matcher *m, qw_cursor *c, uint8_t byte) {
    return kill_unless(c, take(m, c, byte));
}

bool qw_cursor_take_text(qw_json_matcher *m, qw_cursor *c, const char *text) {
    while (*text && qw_cursor_take(m, c, (uint8_t)*text)) text++;
    return c->phase != DEAD;
}

bool qw_cursor_take_content(qw_json_matcher *m, qw_cursor *c, uint8_t byte) {
    if (byte >= 0x20 && byte != '"' && byte != '\\') return qw_cursor_take(m, c, byte);
    if (c->phase == DEAD) return false;
    qw_buf_truncate(&m->escaped, 0);
    qw_json_escape(&m->escaped, (qw_str){(const char *)&byte, 1});
    return qw_cursor_take_text(m, c, m->escaped.data);
}

bool qw_cursor_end_value(qw_json_matcher *m, qw_cursor *c, size_t depth) {
    if (c->phase == SCALAR && !end_value(m, c, is_whole_scalar)) c->phase = DEAD;
    return kill_unless(c, c->phase == AFTER_VALUE && c->depth == depth);
}

uint32_t qw_cursor_room(const qw_cursor *c) {
    bool between_characters = (c->phase == STRING || c->phase == KEY) && c->lexer == PLAIN;
    return between_characters && c->is_free && c->room > c->length ? c->room - c->length : 0;
}

void qw_cursor_drop_room(qw_cursor *c) {
    if (c->phase == STRING || c->phase == KEY) c->is_free &= c->lexer != PLAIN;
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

void qw_json_matcher_compact(qw_json_matcher *m, qw_cursor *const *cursors, size_t count) {
    enum { SLACK = 256 };
    if (m->frames.count + m->bits.count < 2 * m->compacted + SLACK) return;
    qw_json_matcher old = *m;
    *m = (qw_json_matcher){old.grammar, .stamps = old.stamps, .stamp = old.stamp};
    old.stamps = NULL;
    QW_PUSH(&m->levels, (qw_level){0});
    for (size_t i = 0; i < count; i++) {
        qw_cursor *c = cursors[i];
        if (c->phase == DEAD) continue;
        qw_level level = copy_level(m, &old, (qw_level){c->frames, c->outer});
        c->frames = level.frames;
        c->outer = level.outer;
    }
    m->compacted = m->frames.count + m->bits.count;
    qw_json_matcher_free(&old);
}

void qw_json_matcher_free(qw_json_matcher *m) {
    free(m->frames.items);
    free(m->levels.items);
    free(m->bits.items);
    free(m->stamps);
    qw_buf_free(&m->escaped);
}
