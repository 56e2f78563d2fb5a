/* content.h: reads the content of messages, which every protocol gives as a string or as parts. */
#pragma once
#include "api/generation_request.h"

/* Collects one message's content. Set `request` and `role`, zero the rest, and always finish it. */
typedef struct {
    qw_generation_request *request;
    qw_role role;
    qw_buf text, reasoning;
    qw_image_part *first_image, *last_image;
} qw_content;

/* Adds a string, null or a list of parts. */
QW_MUST_USE qw_status qw_content_add(qw_content *content, const qw_json *value, qw_error *err);

/* Adds one part: text, an image, the assistant's reasoning, or a placeholder for what the model
 * cannot read.
 */
QW_MUST_USE qw_status qw_content_add_part(qw_content *content, const qw_json *part, qw_error *err);

/* Adds each string of message["images"], as Ollama's API has them. */
QW_MUST_USE qw_status qw_content_add_images(qw_content *content, const qw_json *message,
                                            qw_error *err);

/* Adds a string, a part or a list of parts as reasoning, whatever their types. */
void qw_content_add_reasoning(qw_content *content, const qw_json *value);

/* Moves the text, images and reasoning into the message, and leaves `content` empty. */
void qw_content_finish(qw_content *content, qw_message *message);

/* Adds a message whose content is `value`, even after a failure. `index` is its place in the
 * client's list. */
QW_MUST_USE qw_status qw_add_message(qw_generation_request *request, qw_role role, size_t index,
                                     const qw_json *value, qw_error *err);

/* Adds a tool's result. `result` has the call's id under `id_key`, and may mark a failure. */
QW_MUST_USE qw_status qw_add_tool_result(qw_generation_request *request, size_t index,
                                         const qw_json *result, const char *id_key,
                                         const qw_json *value, qw_error *err);

/* Reads message["role"], in any case. "developer" is the system, and "function" is a tool. */
QW_MUST_USE qw_status qw_read_role(const qw_json *message, qw_role *out, qw_error *err);
