/* What transformers, TRL, peft, DeepSpeed and torchrun call our keys, for the message about a key that is unknown.
 * docs/translating.md has the same pairs, and a test holds the two together. */
#pragma once

/* What to write in place of one of their settings, as the end of a message; NULL if the name is not one of theirs.
 * It may be written as a flag, and with its value. */
const char *translation_advice(const char *name);
