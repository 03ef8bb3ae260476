/* The run folder: where things lie in it, and who holds it. */
#pragma once

#include <sys/types.h>

#include "base/file.h"
#include "base/json.h"

#define RUN_MANIFEST "run.pipe"
#define RUN_MANIFEST_HEADING "# This run's manifest, with every value resolved. Keys that are absent are unset.\n"
#define RUN_STATUS "status.json"
#define RUN_METRICS "metrics.jsonl"
#define RUN_BOOKMARKS "metrics.bookmarks.json"
#define RUN_PINS "pins.json"
#define RUN_LOCAL "local.json"
#define RUN_SWAPS "swaps.json"
#define RUN_SUSPECT "suspect.txt"
#define RUN_LEADER "leader.json"
#define RUN_KEY "hosts.key"
#define RUN_PEERS "peers.json"
#define RUN_HOSTS "hosts"
#define RUN_CHECKPOINTS "checkpoints"
#define RUN_ORIGIN "origin"
#define RUN_REPLACED "replaced"
#define RUN_FINAL "final"
#define RUN_BEST "best"
#define RUN_REPORT "report.html"
/* For the user's files that stood in the way. */
#define RUN_KEPT "kept"
/* In final/: the step that it holds, the identity of its run, and its files. */
#define FINAL_STAMP "gradpipe.json"

bool run_folder_is(const char *folder);
/* As run_folder_is, for commands that need one. */
bool run_folder_require(const char *folder, error *err);

/* Holds the folder until this process ends, however it ends. A latecomer is told who has it. A folder with somebody
 * else's files under a run's names is refused. */
bool run_folder_lock(const char *folder, error *err);
/* Whether another process holds it. */
bool run_folder_is_held(const char *folder);

/* Changes when the folder is copied, or another user opens it; not when it is renamed. */
figure run_folder_mark(const char *folder);

/* Where a host keeps its lock, status and logs. For host 0 it is the run folder itself. */
file_path run_host_folder(const char *folder, int64_t rank);

typedef VECTOR(int64_t) step_list;

/* The steps that have a checkpoint, rising. */
bool run_list_checkpoints(const char *folder, step_list *steps, error *err);
/* The same, where it does no harm to take a folder that cannot be read for an empty one. */
step_list run_checkpoint_steps(const char *folder);
file_path run_checkpoint_path(const char *folder, int64_t step);
/* Where that checkpoint lies while it is being written or removed. */
file_path run_draft_path(const char *folder, int64_t step);
/* Discards what an interrupted save left. */
bool run_sweep_drafts(const char *folder, error *err);
/* Removes the files that a killed supervisor or logger was writing. */
void run_sweep_own_files(const char *folder);
/* Removes what a start that never came to go has kept in origin/ (origin.h). */
void run_sweep_origins(const char *folder);

/* Moves the file `name` to kept/, and says so on standard error. */
bool run_keep_file(const char *folder, const char *name, error *err);
/* The same for every file that is the user's, under a name that a run may come to write. */
bool run_keep_users_files(const char *folder, error *err);

/* A value of the run's identity as a stamp has it. final/ is passed on to others, so an absolute path is only hashed.
 */
#define STAMPED_PATH "the path whose hash is "
file_path run_stamped_value(const char *value);
/* final/'s stamp, or NULL. */
json_t *run_final_stamp(const char *folder);
int64_t run_final_step(const char *folder, int64_t fallback);
/* best/'s, with its `step` and `valid_loss`; NULL also for a best/ that is the user's. */
json_t *run_best_stamp(const char *folder);
/* What the names that can move, such as a branch on the hub, stood for when the run began. It may be empty. */
json_t *run_pins(const char *folder);
