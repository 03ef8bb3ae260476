/* ResNets, as transformers' `resnet` configs describe them. */
#pragma once

#include "models/model.h"

extern const model_family resnet_family;
