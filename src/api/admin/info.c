/* The health probes, and the model's description. */
#include "api/admin/handlers.h"

qw_status qw_route_live(qw_http_call *call, qw_error *err) {
    qw_json_begin_object(&call->out, NULL);
    qw_json_put_string(&call->out, "status", "ok");
    qw_json_end_object(&call->out);
    return QW_OK;
}

qw_status qw_route_health(qw_http_call *call, qw_error *err) {
    qw_json_begin_object(&call->out, NULL);
    qw_json_put_string(&call->out, "status", "ok");
    qw_json_put_bool(&call->out, "ready", true);
    qw_json_end_object(&call->out);
    return QW_OK;
}

/* Has both OpenAI's and Anthropic's fields, and the context under each name that agents look for.
 */
static void put_model(qw_buf *out, const qw_model_set *models, const qw_runtime *runtime) {
    size_t context = qw_engine_budget(runtime->engine)->context;
    qw_json_begin_object(out, NULL);
    qw_json_put_string(out, "id", runtime->model_name);
    qw_json_put_string(out, "display_name", runtime->model_name);
    qw_json_put_string(out, "object", "model");
    qw_json_put_string(out, "type", "model");
    qw_json_put_string(out, "owned_by", "qwarm");
    qw_json_put_size(out, "created", runtime->loaded_at);
    qw_json_put_size(out, "context_length", context);
    qw_json_put_size(out, "max_model_len", context);
    qw_json_put_size(out, "weight_bytes", runtime->memory.weight_bytes);
    qw_json_put_bool(out, "swaps", models->swaps[runtime - models->items]);
    qw_json_put_size(out, "max_num_seqs", qw_engine_budget(runtime->engine)->max_sequences);
    qw_json_put_bool(out, "vision", !qw_vision_blindness(runtime->vision));
    qw_json_end_object(out);
}

qw_status qw_route_model(qw_http_call *call, qw_error *err) {
    put_model(&call->out, call->models, qw_model_set_choose(call->models, call->argument));
    return QW_OK;
}

qw_status qw_route_models(qw_http_call *call, qw_error *err) {
    qw_buf *out = &call->out;
    qw_json_begin_object(out, NULL);
    qw_json_put_string(out, "object", "list");
    qw_json_put_bool(out, "has_more", false);
    qw_json_begin_array(out, "data");
    for (size_t i = 0; i < call->models->count; i++)
        put_model(out, call->models, &call->models->items[i]);
    qw_json_end_array(out);
    qw_json_end_object(out);
    return QW_OK;
}
