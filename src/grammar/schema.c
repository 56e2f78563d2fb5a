#include "grammar/schema.h"

#include <math.h>
#include <strings.h>

#include "base/utf8.h"

/* The most subschemas that one lookup reads: references may form cycles, or fan out exponentially.
 */
enum { MAX_VISITS = 512 };

typedef struct {
    const qw_json *root;
    int visits;
    bool declared_only;   /* Ignore additionalProperties. */
    const qw_json *first; /* The first schema found for the path. */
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

unsigned qw_schema_type_of(const qw_json *value) {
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
    unsigned listed =
        qw_json_get(schema, "const") ? qw_schema_type_of(qw_json_get(schema, "const")) : 0;
    for (size_t i = 0; i < qw_json_length(choices); i++)
        listed |= qw_schema_type_of(qw_json_at(choices, i));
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

static const char *const COMBINATORS[] = {"allOf", "anyOf", "oneOf"};

/* The schema that this one gives a member or an item, leaving out references and combinators. */
static const qw_json *child_schema(const qw_json *schema, qw_path_part part) {
    if (part.key) return qw_json_get(qw_json_get(schema, "properties"), part.key);
    const qw_json *items = qw_json_get(schema, "items");
    const qw_json *prefix = qw_json_is_array(items) ? items : qw_json_get(schema, "prefixItems");
    if (part.index < qw_json_length(prefix)) return qw_json_at(prefix, part.index);
    return qw_json_is_array(items) ? qw_json_get(schema, "additionalItems") : items;
}

/* The types that any branch of the schema gives the value at `path`; 0 if none describes it. */
static unsigned types_at(walk *w, const qw_json *schema, const qw_path_part *path, size_t depth) {
    if (depth == 0 && schema && !w->first) w->first = schema;
    if (depth == 0) return schema ? allowed_types(w, schema) : 0;
    if (!qw_json_is_object(schema) || ++w->visits > MAX_VISITS) return 0;
    const qw_json *child = child_schema(schema, *path);
    if (child) return types_at(w, child, path + 1, depth - 1);
    unsigned types = types_at(w, qw_schema_referent(w->root, schema), path, depth);
    for (size_t c = 0; c < QW_COUNT(COMBINATORS); c++) {
        const qw_json *branches = qw_json_get(schema, COMBINATORS[c]);
        for (size_t i = 0; i < qw_json_length(branches); i++)
            types |= types_at(w, qw_json_at(branches, i), path, depth);
    }
    if (types || !path->key || w->declared_only) return types;
    const qw_json *others = qw_json_get(schema, "additionalProperties");
    return qw_json_is_object(others) ? types_at(w, others, path + 1, depth - 1) : 0;
}

unsigned qw_schema_types_at(const qw_json *parameters, const qw_path_part *path, size_t depth) {
    unsigned types = types_at(&(walk){parameters}, parameters, path, depth);
    return types ? types : QW_TYPE_ANY;
}

unsigned qw_schema_types(const qw_json *parameters, const char *name) {
    return qw_schema_types_at(parameters, &(qw_path_part){name}, 1);
}

/* The first schema that is declared for the parameter, or NULL. */
static const qw_json *parameter_schema(const qw_json *parameters, const char *name) {
    walk w = {parameters, .declared_only = true};
    types_at(&w, parameters, &(qw_path_part){name}, 1);
    return w.first;
}

bool qw_schema_declares(const qw_json *parameters, const char *name) {
    return parameter_schema(parameters, name) != NULL;
}

static bool lacks_required(walk *w, const qw_json *schema, const qw_json *given) {
    if (!qw_json_is_object(schema) || ++w->visits > MAX_VISITS) return false;
    const qw_json *required = qw_json_get(schema, "required");
    for (size_t i = 0; i < qw_json_length(required); i++)
        if (!qw_json_get(given, qw_json_text(qw_json_at(required, i)).data)) return true;
    const qw_json *all = qw_json_get(schema, "allOf");
    for (size_t i = 0; i < qw_json_length(all); i++)
        if (lacks_required(w, qw_json_at(all, i), given)) return true;
    return lacks_required(w, qw_schema_referent(w->root, schema), given);
}

bool qw_schema_lacks_required(const qw_json *parameters, const qw_json *given) {
    return lacks_required(&(walk){parameters}, parameters, given);
}

bool qw_schema_is_default(const qw_json *parameters, const char *name, const qw_json *value) {
    const qw_json *schema = parameter_schema(parameters, name);
    for (int visits = 0; qw_json_is_object(schema) && visits < MAX_VISITS; visits++) {
        qw_json *declared = NULL;
        if (json_object_object_get_ex(schema, "default", &declared))
            return qw_json_equal(value, declared);
        schema = qw_schema_referent(parameters, schema);
    }
    return false;
}

bool qw_name_fits_tag(qw_str name) {
    return name.size <= QW_MAX_NAME_BYTES && strcspn(name.data, "<>\n") == name.size &&
           qw_utf8_trim(name).size == name.size;
}
