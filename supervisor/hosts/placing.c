#include "placing.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <unistd.h>

#include "formats/run/run_folder.h"
#include "wire/link_endpoint.h"

static int64_t environment_number(const char *name) {
    const char *text = getenv(name);
    char *end = NULL;
    const int64_t number = text && *text ? strtoll(text, &end, 10) : -1;
    return end && *end ? -1 : number;
}

/* A job that is submitted from such a shell inherits the variable, but has no terminal. */
bool placing_is_in_srun_shell(void) {
    static int known = -1;
    if (known < 0) {
        const int terminal = getenv("SLURM_PTY_PORT") ? open("/dev/tty", O_RDONLY | O_CLOEXEC) : -1;
        known = terminal >= 0;
        if (known)
            close(terminal);
    }
    return known;
}

/* A batch script also has ranks in its environment, but no job step. A shell from salloc or `srun --pty` has a job
 * step, but no other host runs the same command. */
static bool is_under_srun(void) {
    const int64_t step = environment_number("SLURM_STEP_ID"), first_special_step = 0xfffffff0;
    return step >= 0 && step < first_special_step && !placing_is_in_srun_shell() &&
           environment_number("SLURM_STEP_NUM_TASKS") > 0 && environment_number("SLURM_PROCID") >= 0;
}

static bool read_leader(const char *endpoint, host_place *out, error *err) {
    link_endpoint at;
    if (!link_endpoint_parse(endpoint, &at, err))
        return blame(err, "run.leader");
    out->leader_host = text_copy(at.host);
    out->leader_port = at.port;
    return true;
}

static bool settle_rank(const run_settings *keys, bool under_srun, host_place *out, error *err) {
    const int64_t tasks = environment_number("SLURM_STEP_NUM_TASKS");
    if (keys->host_rank == OPTION_UNSET && !under_srun)
        return fail_key(err, "run.host_rank", "is needed with run.hosts: 0 on the leader, and up to %d on the others",
                        out->count - 1);
    if (keys->host_rank == OPTION_UNSET && tasks != out->count)
        return fail_key(err, "run.hosts", "is %d, but srun started %" PRId64 " task%s; leave it unset", out->count,
                        tasks, tasks == 1 ? "" : "s");
    const int64_t rank = keys->host_rank == OPTION_UNSET ? environment_number("SLURM_PROCID") : keys->host_rank;
    out->rank = (int)rank;
    return rank < out->count || fail_key(err, "run.host_rank", "is %" PRId64 ", but %d hosts have the ranks 0 to %d",
                                         rank, out->count, out->count - 1);
}

static bool settle(const pipeline *line, bool is_run, host_place *out, error *err) {
    const run_settings *keys = &line->settings;
    const bool under_srun = is_under_srun();
    if (keys->host_timeout.unit != EVERY_SECONDS || keys->host_timeout.length < 1)
        return fail_key(err, "run.host_timeout", "must be a time of 1s or more");
    if (keys->rejoin_timeout.unit != EVERY_SECONDS)
        return fail_key(err, "run.rejoin_timeout", "must be a time, such as 30s or 10m");
    if (keys->hosts != OPTION_UNSET || under_srun)
        out->count = (int)(keys->hosts != OPTION_UNSET ? keys->hosts : environment_number("SLURM_STEP_NUM_TASKS"));
    if (keys->leader && !read_leader(keys->leader, out, err))
        return false;
    if (out->count == 1 && keys->host_rank > 0)
        return fail_key(err, "run.host_rank",
                        "is %" PRId64 ", but there is one host; set run.hosts, with run.leader and run.key",
                        keys->host_rank);
    const bool key_is_idle =
        keys->key && !pipeline_uses(line, "run.key") && !manifest_find(&line->manifest, "run", "key")->inherited;
    if (out->count == 1 && keys->hosts == OPTION_UNSET && !under_srun && (keys->leader || key_is_idle))
        return fail_key(err, keys->leader ? "run.leader" : "run.key", "joins several hosts; set run.hosts%s",
                        keys->leader ? " and run.key"
                                     : " and run.leader, or a key that uses it, such as trainer.remote");
    if (out->count == 1 || !is_run)
        return true;
    if (!settle_rank(keys, under_srun, out, err))
        return false;
    if (!keys->leader && !under_srun)
        return fail_key(err, "run.leader", "is needed with run.hosts: where host 0 listens, as tcp://HOST:PORT");
    if (!keys->key && !under_srun)
        return fail_key(err, "run.key", "is needed with run.hosts: a file from `gradpipe keygen`, the same on all");
    out->makes_key = !keys->key;
    out->key = keys->key ? path_expand(keys->key) : path_join(line->folder.text, RUN_KEY);
    return true;
}

bool placing_settle(const pipeline *line, const char *command, host_place *out, error *err) {
    const bool is_run = text_equal(command, "run");
    *out = (host_place){.count = 1};
    if (!(is_run || text_equal(command, "check")) || settle(line, is_run, out, err))
        return true;
    pipeline_locate_error(line, NULL, path_format("%s", err->key).text, err);
    return false;
}

json_t *placing_own_addresses(void) {
    json_t *addresses = json_array();
    struct ifaddrs *interfaces = NULL;
    getifaddrs(&interfaces);
    for (const struct ifaddrs *each = interfaces; each; each = each->ifa_next) {
        char text[INET_ADDRSTRLEN];
        if (!each->ifa_addr || each->ifa_addr->sa_family != AF_INET || !(each->ifa_flags & IFF_UP) ||
            (each->ifa_flags & IFF_LOOPBACK) ||
            !inet_ntop(AF_INET, &((struct sockaddr_in *)each->ifa_addr)->sin_addr, text, sizeof text))
            continue;
        const bool is_slurms = text_equal(text, getenv("SLURM_LAUNCH_NODE_IPADDR"));
        json_array_insert_new(addresses, is_slurms ? 0 : json_array_size(addresses), json_string(text));
    }
    if (interfaces)
        freeifaddrs(interfaces);
    json_array_append_new(addresses, json_string("127.0.0.1"));
    return addresses;
}

json_t *placing_own_name(void) {
    char name[256] = "";
    gethostname(name, sizeof name - 1);
    return json_text(getenv("SLURMD_NODENAME") ? getenv("SLURMD_NODENAME") : name);
}
