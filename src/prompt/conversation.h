/* conversation.h: the protocol-neutral form of a chat request. */
#pragma once
#include "base/json.h"
#include "base/memory.h"
#include "model/tower.h"

typedef enum { QW_SYSTEM, QW_USER, QW_ASSISTANT, QW_TOOL } qw_role;
typedef enum { QW_UNSET, QW_OFF, QW_ON } qw_switch;
typedef enum { QW_EFFORT_HIGH, QW_EFFORT_MEDIUM, QW_EFFORT_LOW, QW_EFFORT_XHIGH } qw_effort;
typedef enum { QW_CALLS_AUTO, QW_CALLS_NONE, QW_CALLS_REQUIRED } qw_call_policy;

typedef struct {
    qw_str id, name;
    const qw_json *arguments; /* An object, or NULL for none. */
} qw_call;

/* Holds an image's place in a message's text, so that trimming keeps the spaces beside it. It is
 * U+FFFC, and elsewhere it is just that character. */
#define QW_IMAGE_MARK "\xef\xbf\xbc"

typedef struct qw_image_part {
    qw_str data;       /* As the client sent it: base64 or a URL. */
    qw_digest content; /* Of the data. */
    size_t offset;     /* Of its mark in the message's text. */
    struct qw_image_part *next;

    /* Set before it is rendered: either a note that takes its place, or the rest. */
    qw_str note;
    qw_grid grid;
    qw_digest id; /* Covers all that its embeddings depend on. */
} qw_image_part;

typedef struct {
    qw_role role;
    size_t index; /* Its position in the request's list of messages, for the log. */
    qw_str text;
    qw_image_part *images; /* A list, in the order of the text. */
    qw_str reasoning;      /* Its data is NULL if the client sent none. */
    QW_ARRAY(qw_call) calls;
    /* For an assistant message: the id that qwarm gave the reply, if the client sent it back.
     */
    qw_str reply_id;
    qw_str call_id; /* For a tool result: the call that it answers. */
    bool is_block;  /* One of the blocks that make up Anthropic's `system`. */
    bool is_error;  /* The client marked this tool result as a failure. */

    bool shows_reasoning; /* Set by qw_choose_reasoning. */
    /* Set by the reply cache: this reply as the model wrote it, an array of strings and control
     * token ids. */
    const qw_json *generated;
} qw_message;

typedef struct {
    qw_str name;
    qw_str definition; /* The JSON that the prompt shows. */
    const qw_json *parameters;
    bool strict;              /* Its calls must fit `parameters`. */
    bool deferred;            /* Shown where a tool result refers to it, and not at the top. */
    bool loaded;              /* A deferred tool has been shown. */
    bool forbidden;           /* Shown in the prompt, but the reply may not call it. */
    bool freeform;            /* Takes one raw text, as the parameter "input". */
    qw_str group, short_name; /* The parts of `name`, for a tool within a namespace. */
} qw_tool;

typedef QW_ARRAY(qw_tool) qw_tools;

enum { QW_MAX_TOOLS = 2048 }; /* Keeps the linear search in qw_tools_find cheap. */

/* What the answer must be: JSON, or bare text if `regex` or `choices` is set. */
typedef struct {
    bool wanted, strict;
    const qw_json *schema;  /* NULL for any object. */
    qw_str regex;           /* Must match the whole answer. Its data is NULL if there is none. */
    const qw_json *choices; /* An array of strings, one of which is the whole answer; or NULL. */
    const char *field;      /* The request field that holds it, for error messages. */
} qw_output_format;

/* Starts zeroed. Its texts are valid UTF-8, and must live as long as it does. */
typedef struct {
    QW_ARRAY(qw_message) messages;
    qw_tools tools;
    qw_call_policy call_policy;
    qw_str required_tool; /* With QW_CALLS_REQUIRED: the one to call, or empty for any. */
    bool single_call;
    qw_output_format format;
    qw_switch thinking, preserve_thinking;
    qw_effort effort;
    bool continues_last; /* The reply goes on from the last message, which is the assistant's. */
    bool omits_generation_prompt; /* The prompt ends with the last message's turn. */

    QW_ARRAY(qw_image_part *) images; /* Of all messages. */
    qw_strings kept_text;
    QW_ARRAY(qw_json *) kept_json;
    size_t argument_values; /* JSON values parsed so far from arguments sent as strings. */
} qw_conversation;

void qw_conversation_free(qw_conversation *conversation);

/* These take ownership of their argument, and free it with the conversation. */
qw_str qw_conversation_keep_text(qw_conversation *conversation, qw_buf *text);
qw_json *qw_conversation_keep_json(qw_conversation *conversation, qw_json *json);

/* The pointer is valid until the next message is added. */
qw_message *qw_conversation_add(qw_conversation *conversation, qw_role role, size_t index,
                                qw_str text);

/* Appends a mark to `text`, which is to be a message's, and returns an image for that message's
 * list. It borrows `data`. */
qw_image_part *qw_conversation_add_image(qw_conversation *conversation, qw_buf *text, qw_str data);

/* `arguments` is an object, or a string of one. Anything else, such as a call that was cut off,
 * is kept as the text of one parameter, so that the conversation can go on. */
void qw_conversation_add_call(qw_conversation *conversation, qw_message *message, qw_str id,
                              qw_str name, const qw_json *arguments);

/* Adds a tool, defined in the form of Chat Completions. `description` may be NULL. */
qw_tool *qw_conversation_add_tool(qw_conversation *conversation, qw_str name,
                                  const qw_json *description, const qw_json *parameters);

qw_tool *qw_tools_find(const qw_tools *tools, qw_str name);

/* Whether it has a format, requires a call, or allows calls with a strict or forbidden tool. */
bool qw_conversation_is_constrained(const qw_conversation *conversation);

/* The number of system messages at the start. */
size_t qw_conversation_preamble(const qw_conversation *conversation);

/* The number of complete messages: all but one that the reply continues. */
size_t qw_conversation_history(const qw_conversation *conversation);

/* Trimmed, and empty if there is none. */
qw_str qw_message_reasoning(const qw_message *message);

const char *qw_role_name(qw_role role);
