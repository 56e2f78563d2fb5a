/* Completion for bash, zsh and fish, whose scripts in packaging/ only pass the words on. */
#include <stdio.h>

#include "cli/help.h"
#include "formats/file_names.h"
#include "hub/local.h"
#include "runtime/known_models.h"

static void offer(const char *typed, const char *prefix, qw_str word, const char *description) {
    char whole[160];
    snprintf(whole, sizeof whole, "%s%.*s", prefix, (int)word.size, word.data);
    if (!qw_str_starts(qw_str_of(whole), typed)) return;
    printf("%s%s%s\n", whole, description ? "\t" : "", description ? description : "");
}

/* Offers each word of "a|b|c". The list ends at the first space. */
static void offer_choices(const char *typed, const char *choices) {
    if (!strchr(choices, '|')) return;
    for (bool more = true; more;) {
        size_t size = strcspn(choices, "| ");
        offer(typed, "", (qw_str){choices, size}, NULL);
        more = choices[size] == '|';
        choices += size + more;
    }
}

static void offer_commands(qw_commands commands, const char *typed, const char *name) {
    for (qw_commands c = commands; *c; c++) {
        bool repeated = c > commands && strcmp(c[-1]->name, (*c)->name) == 0;
        if (!name && !repeated)
            offer(typed, "", qw_str_of((*c)->name), (*c)->variant ? NULL : (*c)->summary);
        if (name && (*c)->variant && strcmp(name, (*c)->name) == 0)
            offer(typed, "", qw_str_of((*c)->variant), (*c)->summary);
    }
}

static void offer_flags(const qw_command *command, const char *typed) {
    for (const qw_flag_group *group = command->groups; group->title; group++)
        for (const qw_flag *flag = group->flags; flag->name; flag++)
            if (flag->help) offer(typed, "--", qw_str_of(flag->name), flag->help);
    offer(typed, "--", QW_STR("help"), NULL);
}

/* The downloaded models, and the recommended ones for a command that can download them. */
static void offer_models(const qw_command *command, const char *typed) {
    qw_local_models local = qw_local_models_list();
    bool hub_only = command == &QW_RM || command == &QW_PULL;
    qw_strings names = {0};
    for (size_t i = 0; i < local.count; i++)
        if (!hub_only || local.items[i].home == QW_IN_HUB_CACHE)
            QW_PUSH(&names, qw_strdup(local.items[i].name));
    for (size_t i = 0; i < QW_KNOWN_MODEL_COUNT && command != &QW_RM && command != &QW_STOP; i++)
        if (!qw_paths_have(&names, QW_KNOWN_MODELS[i].name))
            QW_PUSH(&names, qw_strdup(QW_KNOWN_MODELS[i].name));
    for (size_t i = 0; i < names.count; i++) offer(typed, "", qw_str_of(names.items[i]), NULL);
    qw_strings_free(&names);
    qw_local_models_free(&local);
}

void qw_complete(qw_commands commands, char **words) {
    size_t count = 0;
    while (words[count]) count++;
    if (count == 0) return;
    const char *typed = words[count - 1];
    const char *before = count > 1 ? words[count - 2] : "";
    words[count - 1] = NULL;
    char **rest = NULL;
    const qw_command *command = qw_command_find(commands, words, &rest);
    if (!command) {
        offer_commands(commands, typed, words[0]);
        return;
    }
    const qw_flag_group *group = NULL;
    const qw_flag *flag = qw_flag_find(command->groups, qw_str_of(before), &group);
    if (flag && flag->value) {
        offer_choices(typed, flag->value);
    } else if (typed[0] == '-') {
        offer_flags(command, typed);
    } else if (qw_str_has(qw_str_of(command->arguments), "MODEL")) {
        offer_models(command, typed);
    } else {
        offer_choices(typed, command->arguments);
    }
}
