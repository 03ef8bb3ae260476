/* The table has a file of its own, so that a test can link a longer one in its place. */
#include "nn/optim/rule.h"

#define ROW(rule) &rule,
const optimizer_rule *const optimizer_rules[] = {OPTIMIZER_RULES(ROW) NULL};
