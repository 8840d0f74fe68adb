// Runs a launch on the host: the kernel's own body, over the grid that the GPU would use.
#include <memory>

#include "cuda/kernels.h"

namespace {

template <class Body>
void run_grid(const ckpt::Launch& launch) {
  const auto shared = std::make_unique<typename Body::Shared>();
  // Backwards, since blocks may run in any order; and each finds rubbish in shared memory.
  for (int64_t block = launch.blocks - 1; block >= 0; --block) {
    memset(static_cast<void*>(shared.get()), 0xcc, sizeof *shared);
    Body::run(launch, block, *shared);
  }
}

}  // namespace

extern "C" void emulate_launch(const char* record) {
#define CKPT_GRID(name) run_grid<ckpt::bodies::name>,
  static void (*const kGrids[])(const ckpt::Launch&) = {CKPT_KERNELS(CKPT_GRID)};
  ckpt::Launch launch;
  memcpy(&launch, record, sizeof launch);
  kGrids[launch.kernel](launch);
}
