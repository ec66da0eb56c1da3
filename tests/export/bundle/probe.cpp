// Answers requests about a bundle, one to a line. Each is a verb, a problem, and how many elements
// its operands are misaligned by. Enums are given by their numbers, and a default type is -1.
#include <cktune/dispatcher.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <thread>

#include "examples/bundle/operands.h"

namespace {

using cktune::Alignment, cktune::Dispatcher, cktune::Problem;

template <class Value = long>
Value next() {
  double value = 0;
  if (std::scanf("%lf", &value) != 1) throw std::runtime_error("The request is cut short.");
  return Value(value);
}

std::optional<DataType> next_type() {
  const int number = next<int>();
  return number < 0 ? std::nullopt : std::optional(DataType(number));
}

Problem next_problem() {
  return {next(), next(),         next(),         DataType(next()),      cktune::Layout(next()),
          next(), next<double>(), next<double>(), next_type(),           next_type(),
          next(), next(),         next(),         cktune::Scale(next()), cktune::Broadcast(next())};
}

Alignment alignment_of(long offset) { return offset ? Alignment::kElement : Alignment::kFull; }

bool is_right(const Dispatcher& dispatcher, const Problem& problem, long offset) {
  const Runtime runtime(dispatcher.arch());
  const Operands operands(runtime, problem, offset);
  const Buffer workspace(runtime, dispatcher.workspace_size(problem, alignment_of(offset)));
  dispatcher.run(operands.a(), operands.b(), operands.c(), problem,
                 {workspace.data(), workspace.size()}, runtime.stream(), operands.scales());
  return operands.hold_the_product();
}

// Every thread takes the same sizes in turn, so they meet each new one together.
int wrong_in_threads(const Dispatcher& dispatcher, const Problem& largest) {
  std::atomic<int> wrong = 0;
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      for (Problem problem = largest; problem.m > 0; --problem.m) {
        wrong += !is_right(dispatcher, problem, 0);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return wrong;
}

// Each child meets a new problem, while other threads of the parent were choosing and running.
bool children_are_right(const Dispatcher& dispatcher, const Problem& problem) {
  std::atomic<bool> finished = false;
  std::thread running([&] {
    while (!finished) is_right(dispatcher, problem, 0);
  });
  std::thread choosing([&] {
    while (!finished) dispatcher.select_kernel(problem);
  });
  int status = 0;
  for (int i = 0; i < 50 && status == 0; ++i) {
    if (fork() == 0) {
      alarm(30);
      Problem other = problem;
      other.m += 1;
      _exit(!is_right(dispatcher, other, 0));
    }
    wait(&status);
  }
  finished = true;
  running.join();
  choosing.join();
  return status == 0;
}

std::string answer(const Dispatcher& dispatcher, const std::string& verb) {
  const Problem problem = next_problem();
  const long offset = next();
  if (verb == "check") return is_right(dispatcher, problem, offset) ? "ok" : "wrong";
  if (verb == "race") return std::to_string(wrong_in_threads(dispatcher, problem)) + " wrong";
  if (verb == "fork") return children_are_right(dispatcher, problem) ? "ok" : "wrong or hung";
  if (verb == "workspace") {
    return std::to_string(dispatcher.workspace_size(problem, alignment_of(offset)));
  }
  if (verb == "run") {  // On the addresses that follow.
    const auto address = [] { return reinterpret_cast<float*>(next()); };
    float *a = address(), *b = address(), *c = address();
    const cktune::Workspace workspace{address(), next<std::size_t>()};
    const cktune::Scales scales{address(), address()};
    dispatcher.run(a, b, c, problem, workspace, address(), scales);
  }
  const cktune::Selection selection = dispatcher.select_kernel(problem, alignment_of(offset));
  return selection ? selection.kernel : "None: " + selection.reason;
}

}  // namespace

int main(int, char** words) try {
  using cktune::Launching;
  const auto launching = std::getenv("ONE_BY_ONE") ? Launching::kOneByOne : Launching::kAsGraph;
  const Dispatcher dispatcher(words[1], std::atoi(words[2]), launching);
  for (char verb[16]; std::scanf("%15s", verb) == 1;) {
    try {
      std::puts(answer(dispatcher, verb).c_str());
    } catch (const cktune::NoKernelError& error) {
      std::printf("NoKernelError: %s\n", error.what());
    } catch (const cktune::Error& error) {
      std::printf("Error: %s\n", error.what());
    }
  }
} catch (const cktune::Error& error) {
  std::printf("Error: %s\n", error.what());
}
