// A lock that is safe across fork().
#pragma once
#include <pthread.h>

#include <mutex>
#include <new>
#include <shared_mutex>
#include <unordered_set>

namespace cktune::bundle {

// A child process has only the thread that forked, and would wait for ever for a lock that another
// thread held. So a fork first takes each of these, which also keeps what they guard consistent.
// A thread must hold only one at a time.
class ForkSafeMutex : public std::shared_mutex {
 public:
  ForkSafeMutex() {
    const std::lock_guard listing(all().lock);
    all().mutexes.insert(this);
  }

  ~ForkSafeMutex() {
    const std::lock_guard listing(all().lock);
    all().mutexes.erase(this);
  }

 private:
  struct List {
    List() { pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child); }

    std::mutex lock;
    std::unordered_set<std::shared_mutex*> mutexes;
  };

  // Never destroyed, since a dispatcher may be a global that outlives it.
  static List& all() {
    static List* list = new List;
    return *list;
  }

  static void before_fork() {
    all().lock.lock();
    for (std::shared_mutex* mutex : all().mutexes) mutex->lock();
  }

  static void after_fork_in_parent() {
    for (std::shared_mutex* mutex : all().mutexes) mutex->unlock();
    all().lock.unlock();
  }

  // A shared mutex knows its writer by a thread id, which differs here. So it is recreated.
  static void after_fork_in_child() {
    for (std::shared_mutex* mutex : all().mutexes) new (mutex) std::shared_mutex;
    all().lock.unlock();
  }
};

}  // namespace cktune::bundle
