// The host runtime: runs the blocks of a grid on a pool of threads, the caller among them.
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <system_error>
#include <thread>

#include "common/platform.h"

namespace {

struct Grid {
  host::Entry entry;
  void* const* arguments;
  i64 blocks, shared_bytes;
};

struct Scratch {
  void* data = nullptr;
  i64 size = 0;

  ~Scratch() { std::free(data); }

  bool reserve(i64 bytes) {
    if (bytes <= size) return true;
    std::free(data);
    data = std::aligned_alloc(4096, ceil_div<i64>(bytes, 4096) * 4096);
    size = data ? bytes : 0;
    return data;
  }
};

class Pool {
 public:
  explicit Pool(i64 threads) {
    try {
      for (i64 i = 1; i < threads; ++i) std::thread(&Pool::serve, this).detach();
    } catch (const std::system_error&) {
      // A limit on processes. Those that started already use this pool, and can do the work.
    }
  }

  bool run(const Grid& grid) {
    std::lock_guard one_grid_at_a_time(launch_mutex_);
    grid_ = grid;
    failed_ = false;
    unfinished_ = grid.blocks;
    unclaimed_ = grid.blocks;
    if (grid.blocks > 1 && sleepers_ > 0) {
      std::lock_guard lock(sleep_mutex_);
      wake_.notify_all();
    }
    work();
    while (unfinished_ > 0) std::this_thread::yield();
    return !failed_;
  }

 private:
  // A claimed block keeps its grid alive, so grid_ is read only after the claim.
  void work() {
    thread_local Scratch scratch;
    for (i64 left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      if (scratch.reserve(grid_.shared_bytes)) {
        const host::Block block{grid_.blocks - left, grid_.blocks, scratch.data};
        grid_.entry(grid_.arguments, &block);
      } else {
        failed_ = true;
      }
      --unfinished_;
      left = unclaimed_;
    }
  }

  // Waking a thread takes longer than a small GEMM, so an idle one looks for work a while first.
  void serve() {
    using Clock = std::chrono::steady_clock;
    for (;; work()) {
      const auto patience = Clock::now() + std::chrono::microseconds(100);
      while (unclaimed_ == 0 && Clock::now() < patience) std::this_thread::yield();
      if (unclaimed_ > 0) continue;
      std::unique_lock lock(sleep_mutex_);
      ++sleepers_;
      wake_.wait(lock, [this] { return unclaimed_ > 0; });
      --sleepers_;
    }
  }

  Grid grid_{};
  std::atomic<i64> unclaimed_{0}, unfinished_{0}, sleepers_{0};
  std::atomic<bool> failed_{false};
  std::mutex launch_mutex_, sleep_mutex_;
  std::condition_variable wake_;
};

// Never destroyed, since its threads outlive main(). A forked child has none of them, and starts
// anew.
struct Process {
  std::once_flag started;
  Pool* pool = nullptr;
};
Process* process = new Process;
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { process = new Process; });

}  // namespace

// Returns zero on success.
extern "C" __attribute__((visibility("default"))) int cktune_run_grid(host::Entry entry,
                                                                      void* const* arguments,
                                                                      i64 blocks, i64 shared_bytes,
                                                                      i64 threads) {
  try {
    std::call_once(process->started, [&] { process->pool = new Pool(threads); });
    return !process->pool->run({entry, arguments, blocks, shared_bytes});
  } catch (const std::exception&) {
    return 1;
  }
}
