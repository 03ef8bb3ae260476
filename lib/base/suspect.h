/* With this exit code, a stage says that what the run has computed so far may be wrong. The supervisor then marks the
 * run folder, and does not resume it. */
#pragma once

enum { EXIT_RESULTS_SUSPECT = 77 };
