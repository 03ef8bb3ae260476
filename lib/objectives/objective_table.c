/* The table has a file of its own, so that a test can link a longer one in its place. */
#include "objectives/objective.h"

#define ROW(name) &name##_objective,
const objective *const objective_table[] = {OBJECTIVES(ROW) NULL};
