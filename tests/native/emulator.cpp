// Runs a launch on the host: the kernel's own body, over the grid that the GPU would use.
#include <vector>

#include "cuda/body.h"

extern "C" void emulate_launch(const ckpt::Launch* launch) {
  using namespace ckpt;
  // Backwards, since blocks may run in any order.
  for (int64_t block = launch->blocks - 1; block >= 0; --block) {
    BlockPlan plan;
    std::vector<double> room(spline_room(*launch));
    plan_block(*launch, block, plan, room.data());
    for (int thread = 0; thread < kBlockThreads; ++thread) {
      const Fault fault =
          launch->general ? run_thread<true>(plan, thread) : run_thread<false>(plan, thread);
      Fault& slot = reinterpret_cast<Fault*>(launch->faults)[plan.fault_slot];
      slot = earlier(slot, fault);
    }
  }
}
