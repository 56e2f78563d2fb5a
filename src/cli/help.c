#include "cli/help.h"

#include <stdio.h>

enum { FLAG_COLUMN = 36, SUMMARY_COLUMN = 20, LINE_WIDTH = 100 };

static const char PURPOSE[] =
    "serves Qwen3.5 models to coding agents, and resumes their conversations from disk";
static const char VARIABLES[] =
    "Each flag can also be set in the environment: --cache-dir as QWARM_CACHE_DIR.";

static int print_name(const qw_command *c) {
    return printf("%s%s%s", c->name, c->variant ? " " : "", c->variant ? c->variant : "");
}

/* Takes the first line off the text. */
static qw_str next_line(const char **text) {
    qw_str line = {*text, strcspn(*text, "\n")};
    *text += line.size + ((*text)[line.size] == '\n');
    return line;
}

void qw_help_overview(qw_commands commands) {
    printf("qwarm %s.\n\nUsage: qwarm COMMAND [FLAGS]\n\n", PURPOSE);
    for (qw_commands c = commands; *c; c++) {
        int width = printf("  ") + print_name(*c);
        printf("%*s%s\n", SUMMARY_COLUMN - width, "", (*c)->summary);
    }
    puts("\nExamples:\n"
         "  qwarm serve Qwen/Qwen3.5-4B\n"
         "  qwarm launch claude\n"
         "\nEach command takes --help. qwarm --version prints the version.");
}

void qw_help_command(const qw_command *c) {
    printf("Usage: qwarm ");
    print_name(c);
    printf("%s%s [FLAGS]\n\n%s\n\nExamples:\n", *c->arguments ? " " : "", c->arguments, c->about);
    for (const char *text = c->examples; *text;) {
        qw_str line = next_line(&text);
        printf("  %.*s\n", (int)line.size, line.data);
    }
    qw_help_flags(c->groups);
}

/* Prints a flag's help from FLAG_COLUMN on, wrapped at spaces. `column` is the cursor's. */
static void print_wrapped(const char *text, int column) {
    for (; *text; column = 0) {
        qw_str line = qw_str_of(text);
        if (line.size > LINE_WIDTH - FLAG_COLUMN) {
            qw_str fitting = qw_str_slice(line, 0, LINE_WIDTH - FLAG_COLUMN + 1);
            line.size = qw_min(qw_str_find_last(fitting, QW_STR(" ")), line.size);
        }
        printf("%*s%.*s\n", FLAG_COLUMN - column, "", (int)line.size, text);
        text += line.size + (text[line.size] == ' ');
    }
}

typedef struct {
    char text[160];
} flag_usage;

static flag_usage usage_of(const qw_flag *flag) {
    flag_usage usage;
    snprintf(usage.text, sizeof usage.text, "%s%s--%s %s", flag->short_form ? flag->short_form : "",
             flag->short_form ? ", " : "", flag->name, flag->value ? flag->value : "");
    return usage;
}

void qw_help_flags(const qw_flag_group *groups) {
    for (const qw_flag_group *group = groups; group->title; group++) {
        printf("\n%s:\n", group->title);
        for (const qw_flag *flag = group->flags; flag->name; flag++) {
            if (!flag->help) continue;
            int width = printf("  %s", usage_of(flag).text);
            if (width >= FLAG_COLUMN) putchar('\n');
            print_wrapped(flag->help, width >= FLAG_COLUMN ? 0 : width);
        }
    }
    if (groups->title) printf("\n%s\n", VARIABLES);
}

static void print_roff_line(qw_str line) {
    fputs(line.size == 0 ? ".PP" : line.data[0] == ' ' ? "" : "\\&", stdout);
    for (size_t i = 0; i < line.size; i++) {
        const char *escape = line.data[i] == '-'    ? "\\-"
                             : line.data[i] == '\\' ? "\\e"
                             : line.data[i] == '\'' ? "\\(aq"
                                                    : NULL;
        escape ? fputs(escape, stdout) : putchar(line.data[i]);
    }
    putchar('\n');
}

static void print_roff(const char *text) {
    while (*text) print_roff_line(next_line(&text));
}

static void print_roff_command(const qw_command *c) {
    printf(".SS \"qwarm ");
    print_name(c);
    printf(" %s\"\n", c->arguments);
    print_roff(c->about);
    puts(".PP\n.RS\n.nf");
    print_roff(c->examples);
    puts(".fi\n.RE");
    for (const qw_flag_group *group = c->groups; group->title; group++) {
        printf(".PP\n%s:\n", group->title);
        for (const qw_flag *flag = group->flags; flag->name; flag++) {
            if (!flag->help) continue;
            puts(".TP\n.B");
            print_roff(usage_of(flag).text);
            print_roff(flag->help);
        }
    }
}

void qw_help_manual(qw_commands commands) {
    printf(".TH QWARM 1 \"\" \"qwarm " QW_VERSION "\"\n.SH NAME\nqwarm \\- %s\n"
           ".SH SYNOPSIS\n.B qwarm\n.I COMMAND\n.RI [ FLAGS ]\n.SH COMMANDS\n",
           PURPOSE);
    for (qw_commands c = commands; *c; c++) print_roff_command(*c);
    puts(".SH ENVIRONMENT");
    print_roff(VARIABLES);
    print_roff("Downloads follow HF_HOME, HF_HUB_CACHE, HF_TOKEN, HF_ENDPOINT and HF_HUB_OFFLINE.");
    print_roff("Ollama's models are looked for in OLLAMA_MODELS, if that is set.");
    puts(".SH FILES\n.TP\n.I ~/.cache/qwarm/checkpoints\nThe checkpoints. They hold the "
         "conversations, and can be deleted at any time.\n.TP\n.I ~/.cache/huggingface/hub\n"
         "The models.\n.SH \"SEE ALSO\"\nThe manual, in\n.IR share/doc/qwarm .");
}
