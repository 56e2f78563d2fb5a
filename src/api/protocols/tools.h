/* tools.h: tools and calls, as far as the protocols treat them alike. */
#pragma once
#include "api/protocols/fields.h"

/* Calls `read` on each element of body[key], and checks the limit on tools. */
QW_MUST_USE qw_status qw_read_tools(qw_generation_request *request, const qw_json *body,
                                    const char *key, qw_element_fn *read, void *context,
                                    qw_error *err);

/* For the protocols that do not have Chat Completions' older `functions`. */
QW_MUST_USE qw_status qw_refuse_functions(const qw_json *body, qw_error *err);

/* Lists a tool that the provider would have run, such as web search, as not available. */
void qw_add_hosted_tool(qw_generation_request *request, qw_str type);

/* The model sees one flat list of functions, so a namespace's tool is named "namespace__name". The
 * result is kept. */
qw_str qw_qualified_tool_name(qw_generation_request *request, qw_str group, qw_str name);

/* Adds a call to a message of the history. `function` has its name and namespace. `arguments` is an
 * object, or a string that holds one. */
QW_MUST_USE qw_status qw_add_call(qw_generation_request *request, qw_message *message, qw_str id,
                                  const qw_json *function, const qw_json *arguments, qw_error *err);

/* Reads tool_choice, in any protocol's form, and parallel_tool_calls. Call it after the tools. */
QW_MUST_USE qw_status qw_read_tool_choice(qw_generation_request *request, const qw_json *body,
                                          qw_error *err);

/* Writes the id of one of the reply's calls, behind the protocol's prefix. */
void qw_put_call_id(qw_buf *out, const char *key, const char *prefix, const qw_item *call);
