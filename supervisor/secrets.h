/* Keeps tokens and keys out of the run folder, where every value and command is written. No error shows the value. */
#pragma once

#include "manifest.h"

bool secrets_check_manifest(const manifest *written, error *err);
/* `what` names the value. */
bool secrets_check_value(const char *what, const char *value, error *err);
