#include "trust.h"

#include "base/hash.h"
#include "sources.h"

bool trust_is_inherited(const stage *self, const char *path) {
    return json_get_flag(json_object_get(self->hello, "kept"), hash_hex(source_identity(path)).text);
}

void trust_bequeath(stage *self, const char *path) {
    stage_tell(self,
               message_new("keep", 0, json_build("{s{sb}}", "value", hash_hex(source_identity(path)).text, true)));
}
