#include "inquiry.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "wire/lifeline.h"

static json_t *describe_stage(const pipeline_stage *owner, json_t *dropped) {
    json_t *flags = json_array();
    EACH (flag, &owner->flags)
        json_array_append_new(flags, json_text(*flag));
    return json_build("{sO so si sO sO}", "description", owner->description, "flags", flags, "processes",
                      owner->processes, "values", owner->values, "dropped", dropped);
}

static _Noreturn void inquire(int answer, pipeline *line, pipeline_stage *owner, const char *command) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* The stages' lifelines must close with the supervisor. */
    dup2(answer, LIFELINE_DESCRIPTOR);
    closefrom(LIFELINE_DESCRIPTOR + 1);
    json_t *dropped = json_array();
    error err;
    json_t *found = pipeline_replace(line, owner, command, dropped, &err)
                        ? describe_stage(owner, dropped)
                        : json_build("{so si}", "cause", json_text(err.text), "code", (int)err.kind);
    _exit(json_dumpfd(found, LIFELINE_DESCRIPTOR, 0) != 0);
}

bool inquiry_begin(inquiry *self, pipeline *line, pipeline_stage *owner, const char *command, error *err) {
    const int answer = spawn_scratch_file();
    const pid_t child = fork();
    if (child == 0)
        inquire(answer, line, owner, command);
    if (child < 0) {
        close(answer);
        return fail_errno(err, ERR_SYSTEM, "starting the new %s", owner->name);
    }
    *self = (inquiry){child, answer, owner->name, command};
    return true;
}

bool inquiry_is_over(const inquiry *self) {
    return !self->child || spawn_has_ended(self->child);
}

void inquiry_cancel(inquiry *self) {
    if (!self->child)
        return;
    kill(self->child, SIGKILL);
    waitpid(self->child, NULL, 0);
    close(self->answer);
    *self = (inquiry){0};
}

bool inquiry_take(inquiry *self, pipeline_stage *out, json_t *dropped, error *err) {
    lseek(self->answer, 0, SEEK_SET);
    json_t *found = json_loadfd(self->answer, 0, NULL), *flag;
    const char *cause = found ? json_get_text(found, "cause") : "the process that asked the new stage died";
    if (cause) {
        error_set(err, json_get_integer(found, "code", 0) == ERR_INPUT ? ERR_INPUT : ERR_SYSTEM, "%s", cause);
    } else {
        *out = (pipeline_stage){self->stage,
                                text_copy(self->command),
                                "the new command",
                                json_incref(json_object_get(found, "description")),
                                .processes = (int)json_get_integer(found, "processes", 1),
                                .values = json_incref(json_object_get(found, "values")),
                                .fingerprints = json_object()};
        size_t index;
        json_array_foreach (json_object_get(found, "flags"), index, flag)
            PUSH(&out->flags, text_copy(json_string_value(flag)));
        json_array_extend(dropped, json_object_get(found, "dropped"));
    }
    const bool ok = !cause;
    json_decref(found);
    inquiry_cancel(self);
    return ok;
}
