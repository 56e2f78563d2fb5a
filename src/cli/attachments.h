/* attachments.h: the images that go with the next message of a chat. */
#pragma once
#include "base/buffer.h"
#include "base/error.h"

/* As large as a request's body may be. */
#define QW_MAX_INPUT_BYTES (64 * QW_MIB)

/* Whether the bytes start as a PNG, JPEG, GIF or WebP file does. */
bool qw_is_image(qw_str bytes);

/* Both append a content part, as JSON, to a list of them. */
void qw_attach_image(qw_buf *parts, qw_str bytes);
QW_MUST_USE qw_status qw_attach_image_file(qw_buf *parts, const char *path, qw_error *err);

/* Appends a user's message of these parts and then the text to a list of messages. */
void qw_messages_add_with_parts(qw_buf *messages, qw_str parts, qw_str text);
