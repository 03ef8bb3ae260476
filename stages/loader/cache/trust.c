#include "trust.h"

#include "base/hash.h"
#include "stamps.h"

bool trust_is_inherited(const stage *self, const char *path) {
    return json_get_flag(self->kept, hash_hex(stamp_identity(path)).text);
}

void trust_bequeath(stage *self, const char *path) {
    stage_keep(self, hash_hex(stamp_identity(path)).text, json_true());
}
