// Spreads chunks over threads that live for one call. A pool would hang after fork.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <exception>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "cpu/schedule.h"

namespace ckpt {

struct Crew {
  int threads = 1;
  // Called on the caller's thread now and then with the share done. It may throw, to stop the work.
  std::function<void(double)> poll;
  // Starting a thread and waking its core take as long as moving this much.
  int64_t bytes_worth_a_thread = 4 << 20;
};

// Callers may have set flush-to-zero, which would change the bytes.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    fegetenv(&saved_);
    fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { fesetenv(&saved_); }

 private:
  fenv_t saved_;
};

// Each thread calls make_worker() once, then the worker on chunk after chunk, in increasing order.
// A worker returns false to stop new turns from starting; all earlier ones still finish.
template <class MakeWorker>
void parallel_for(const Crew& crew, const Schedule& schedule, MakeWorker make_worker) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kPollInterval = std::chrono::milliseconds(50);
  const int64_t turns = schedule.turns();
  std::atomic<int64_t> next{0};
  std::exception_ptr failure;
  std::mutex failure_lock;

  const auto work = [&](bool polls) {
    try {
      const DefaultFloatMode float_mode;
      auto worker = make_worker();
      auto polled = Clock::now();
      for (int64_t turn; (turn = next++) < turns;) {
        if (!schedule.take(turn, worker)) next = turns;
        if (polls && Clock::now() - polled > kPollInterval) {
          crew.poll(schedule.progress(turn));
          polled = Clock::now();
        }
      }
    } catch (...) {
      next = turns;
      const std::lock_guard<std::mutex> hold(failure_lock);
      if (!failure) failure = std::current_exception();
    }
  };

  const int64_t wanted =
      std::min({int64_t{crew.threads}, turns, 1 + schedule.bytes() / crew.bytes_worth_a_thread});
  std::vector<std::thread> helpers;
  try {
    for (int64_t i = 1; i < wanted; ++i) helpers.emplace_back(work, false);
  } catch (const std::system_error&) {
    // At the process's thread limit, those that did start share the work.
  }
  work(bool(crew.poll));
  for (std::thread& helper : helpers) helper.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace ckpt
