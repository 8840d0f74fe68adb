#pragma once

#include "core/launch.h"

namespace ckpt {

// Queues a kernel on a stream of a device. Returns null, or what went wrong.
const char* enqueue(const Launch& launch, int device, void* stream);

}  // namespace ckpt
