// Runs a job table on the CPU.
#pragma once

#include "cpu/isa.h"
#include "cpu/parallel.h"

namespace ckpt {

// Writes each job's first fault, or kNoFault, to `faults`. A job whose output store is negative is
// computed for its fault alone. With `strict`, any fault ends the run; otherwise only kUnequal
// does. The schedule may be from an earlier run, if that read every input that this one does.
void run(const Table& table, Stores& stores, const Schedule& schedule, const Kernels& kernels,
         Crew crew, bool strict, Fault* faults);

}  // namespace ckpt
