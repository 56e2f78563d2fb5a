#include "grammar/schema.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "base/python_json.h"
#include "base/utf8.h"

/* References may form cycles, or fan out exponentially. */
enum { MAX_VISITS = 512 };
#define MAX_VALUES ((size_t)1000000)

typedef struct {
    const qw_json *root;
    int visits;
} walk;

unsigned qw_schema_type_named(qw_str name) {
    static const struct {
        const char *name;
        unsigned types;
    } NAMES[] = {
        {"string", QW_TYPE_STRING},   {"null", QW_TYPE_NULL},
        {"boolean", QW_TYPE_BOOLEAN}, {"integer", QW_TYPE_INTEGER},
        {"array", QW_TYPE_ARRAY},     {"number", QW_TYPE_INTEGER | QW_TYPE_FRACTION},
        {"object", QW_TYPE_OBJECT},
    };
    for (size_t i = 0; i < QW_COUNT(NAMES); i++)
        if (strcasecmp(name.data, NAMES[i].name) == 0) return NAMES[i].types;
    return QW_TYPE_ANY;
}

static unsigned type_of(const qw_json *value) {
    switch (json_object_get_type(value)) {
    case json_type_null: return QW_TYPE_NULL;
    case json_type_boolean: return QW_TYPE_BOOLEAN;
    case json_type_string: return QW_TYPE_STRING;
    case json_type_array: return QW_TYPE_ARRAY;
    case json_type_object: return QW_TYPE_OBJECT;
    default: break;
    }
    double number = json_object_get_double(value);
    return number == floor(number) ? QW_TYPE_INTEGER : QW_TYPE_FRACTION;
}

const qw_json *qw_schema_referent(const qw_json *root, const qw_json *schema) {
    qw_str reference = qw_json_get_text(schema, "$ref");
    qw_json *target = NULL;
    if (!qw_str_starts(reference, "#")) return NULL;
    return json_pointer_get((qw_json *)root, reference.data + 1, &target) == 0 ? target : NULL;
}

static unsigned declared_types(const qw_json *schema) {
    const qw_json *type = qw_json_get(schema, "type");
    unsigned types = qw_json_length(type) > 0 ? 0 : qw_schema_type_named(qw_json_text(type));
    for (size_t i = 0; i < qw_json_length(type); i++)
        types |= qw_schema_type_named(qw_json_text(qw_json_at(type, i)));
    if (!type && qw_json_get(schema, "properties")) types = QW_TYPE_OBJECT;
    if (!type && qw_json_get(schema, "items")) types = QW_TYPE_ARRAY;
    const qw_json *choices = qw_json_get(schema, "enum");
    unsigned listed = qw_json_get(schema, "const") ? type_of(qw_json_get(schema, "const")) : 0;
    for (size_t i = 0; i < qw_json_length(choices); i++) listed |= type_of(qw_json_at(choices, i));
    return listed & types ? listed & types : types;
}

static unsigned allowed_types(walk *w, const qw_json *schema) {
    if (!qw_json_is_object(schema) || ++w->visits > MAX_VISITS) return QW_TYPE_ANY;
    unsigned types = declared_types(schema) & allowed_types(w, qw_schema_referent(w->root, schema));
    const qw_json *all = qw_json_get(schema, "allOf");
    for (size_t i = 0; i < qw_json_length(all); i++) types &= allowed_types(w, qw_json_at(all, i));
    const qw_json *unions[] = {qw_json_get(schema, "anyOf"), qw_json_get(schema, "oneOf")};
    for (size_t u = 0; u < QW_COUNT(unions); u++) {
        unsigned some = qw_json_length(unions[u]) > 0 ? 0 : QW_TYPE_ANY;
        for (size_t i = 0; i < qw_json_length(unions[u]); i++)
            some |= allowed_types(w, qw_json_at(unions[u], i));
        types &= some;
    }
    return types | (qw_json_is_true(qw_json_get(schema, "nullable")) ? QW_TYPE_NULL : 0);
}

/* The types that any branch of an object's schema gives the property; 0 if none names it.
 * *first is set to the first schema found for it. */
static unsigned property_types(walk *w, const qw_json *object, const char *name,
                               const qw_json **first) {
    if (!qw_json_is_object(object) || ++w->visits > MAX_VISITS) return 0;
    const qw_json *schema = qw_json_get(qw_json_get(object, "properties"), name);
    if (schema && !*first) *first = schema;
    if (schema) return allowed_types(w, schema);
    unsigned types = property_types(w, qw_schema_referent(w->root, object), name, first);
    static const char *const BRANCHES[] = {"allOf", "anyOf", "oneOf"};
    for (size_t b = 0; b < QW_COUNT(BRANCHES); b++) {
        const qw_json *branches = qw_json_get(object, BRANCHES[b]);
        for (size_t i = 0; i < qw_json_length(branches); i++)
            types |= property_types(w, qw_json_at(branches, i), name, first);
    }
    return types;
}

unsigned qw_schema_types(const qw_json *parameters, const char *name) {
    walk w = {parameters, 0};
    const qw_json *schema = NULL;
    unsigned types = property_types(&w, parameters, name, &schema);
    if (!schema) types = allowed_types(&w, qw_json_get(parameters, "additionalProperties"));
    return types ? types : QW_TYPE_ANY;
}

bool qw_schema_is_default(const qw_json *parameters, const char *name, const qw_json *value) {
    walk w = {parameters, 0};
    const qw_json *schema = NULL;
    property_types(&w, parameters, name, &schema);
    const qw_json *fallback = qw_json_get(schema, "default");
    if (fallback) return qw_json_equal(value, fallback);
    return !value || (type_of(value) == QW_TYPE_BOOLEAN && !qw_json_is_true(value));
}

/* json-c reads NaN and Infinity, which are no JSON. */
static bool is_finite(const qw_json *value) {
    bool finite =
        !json_object_is_type(value, json_type_double) || isfinite(json_object_get_double(value));
    for (size_t i = 0; i < qw_json_length(value); i++) finite &= is_finite(qw_json_at(value, i));
    for (qw_json_member m = qw_json_first(value); m.key; m = qw_json_next(m))
        finite &= is_finite(m.value);
    return finite;
}

/* Qwen3.5's template shows the model Python's spellings, so it writes them too. */
static qw_str json_spelling(qw_str text) {
    if (qw_str_is(text, "True")) return QW_STR("true");
    if (qw_str_is(text, "False")) return QW_STR("false");
    return qw_str_is(text, "None") ? QW_STR("null") : text;
}

/* json-c reads 007 and 1. as numbers; where text is possible, they are text. */
static bool is_loose_number(qw_str text) {
    if (qw_str_starts(text, "-")) text = qw_str_from(text, 1);
    bool padded =
        text.size > 1 && text.data[0] == '0' && text.data[1] >= '0' && text.data[1] <= '9';
    return padded || qw_str_ends(text, ".");
}

void qw_schema_convert(unsigned types, qw_str text, qw_buf *out) {
    qw_str bare = json_spelling(qw_utf8_trim(text));
    qw_json *value = NULL;
    qw_error ignored;
    bool may_be_text = types & QW_TYPE_STRING;
    bool typed = qw_json_parse(bare, MAX_VALUES, &value, &ignored) == QW_OK && is_finite(value);
    /* Where the schema rules out text, a value of the wrong type at least says what was meant. */
    if (typed && may_be_text)
        typed = (type_of(value) & types & ~(unsigned)QW_TYPE_STRING) && !is_loose_number(bare);
    if (typed)
        qw_python_dumps(out, value);
    else
        qw_json_quote(out, text);
    qw_json_free(value);
}

bool qw_name_fits_tag(qw_str name) {
    return name.size <= QW_MAX_NAME_BYTES && strcspn(name.data, "<>\n") == name.size &&
           qw_utf8_trim(name).size == name.size;
}
