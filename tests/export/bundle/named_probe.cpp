// Answers requests about the problems that `call` takes, one to a line. Each is a verb, the place
// of a tuned problem, and the rows or tokens to give it.
#include <cktune/dispatcher.h>

#include <deque>
#include <fstream>
#include <iostream>
#include <iterator>
#include <sstream>

namespace {

using cktune::CallProblem, cktune::DataType, cktune::Dispatcher, cktune::Operands;

CallProblem with_load(CallProblem problem, long load) {
  if (auto* gemm = std::get_if<cktune::Problem>(&problem)) gemm->m = load;
  if (auto* layer = std::get_if<cktune::MoeProblem>(&problem)) layer->tokens = load;
  if (auto* grouped = std::get_if<cktune::GroupedProblem>(&problem)) {
    (grouped->layout == cktune::Layout::kCrr ? grouped->k : grouped->m) = load;
  }
  return problem;
}

struct alignas(256) Line {
  char bytes[256];
};

// The files of a folder are the operands, on the CPU. Each is written back afterwards.
void compute(const Dispatcher& dispatcher, const CallProblem& problem, std::istream& words) {
  std::deque<std::vector<Line>> memory;
  const auto allocate = [&](std::size_t bytes) {
    return memory.emplace_back(bytes / 256 + 1).data();
  };
  std::string folder;
  words >> folder;
  const std::vector<std::string> names(std::istream_iterator<std::string>(words), {});
  Operands given, needed;
  for (const std::string& name : names) {
    std::ifstream file(folder + "/" + name, std::ios::binary | std::ios::ate);
    const std::size_t bytes = file.tellg();
    Line* data = allocate(bytes);
    file.seekg(0).read(data->bytes, bytes);
    given.push_back({name, data});
  }
  const std::vector<cktune::OperandInfo> operands = dispatcher.operands(problem);
  for (const auto& [name, bytes, is_repacked] : operands) {
    if (is_repacked) {
      Line* copy = allocate(bytes);
      dispatcher.repack(problem, given, name, copy);
      needed.push_back({name, copy});
    }
    for (const cktune::Operand& operand : given) {
      if (operand.name == name) needed.push_back(operand);
    }
  }
  const std::size_t bytes = dispatcher.workspace_size(problem);
  dispatcher.call(problem, needed, {allocate(bytes), bytes});
  for (std::size_t i = 0; i < operands.size(); ++i) {
    std::ofstream(folder + "/" + operands[i].name, std::ios::binary)
        .write(static_cast<const char*>(needed[i].data), operands[i].bytes);
  }
}

// Pairs of a name and an address follow. `workspace` is one of the names.
void on_addresses(const Dispatcher& dispatcher, const CallProblem& problem, std::istream& words,
                  const std::string& repacked) {
  std::deque<std::string> names;
  Operands operands;
  cktune::Workspace workspace;
  for (std::uintptr_t address; words >> names.emplace_back() >> address;) {
    void* data = reinterpret_cast<void*>(address);
    if (names.back() == "workspace") {
      workspace = {data, std::size_t{1} << 40};
    } else {
      operands.push_back({names.back(), data});
    }
  }
  void* stream = reinterpret_cast<void*>(77);
  if (repacked.empty()) return dispatcher.call(problem, operands, workspace, stream);
  dispatcher.repack(problem, operands, repacked, workspace.data, stream);
}

// As a user would write them, with every default left unsaid.
CallProblem written_out(std::size_t place) {
  cktune::MoeProblem layer{1, 6, 2, 64, 32};
  layer.gate = cktune::Gate::kClamped;
  layer.interleaved = layer.bias = true;
  layer.b_dtype = DataType::kMxfp4;
  layer.skew = 0.1;
  cktune::Problem int4{1, 24, 256, DataType::kBf16};
  int4.b_dtype = DataType::kInt4;
  int4.zero_point = true;
  const cktune::GroupedProblem gradient{20, 9, 1, 5, DataType::kBf16, cktune::Layout::kCrr};
  const CallProblem problems[] = {layer, int4, gradient, cktune::MoeProblem{1, 6, 2, 64, 32}};
  return problems[place];
}

std::string answer(const Dispatcher& dispatcher, std::istringstream words) {
  std::string verb, repacked;
  long place, load;
  words >> verb >> place >> load;
  const CallProblem problem = with_load(
      verb == "written" ? written_out(place) : dispatcher.call_problems().at(place), load);
  if (verb == "operands") {
    std::string listed;
    for (const cktune::OperandInfo& operand : dispatcher.operands(problem)) {
      listed += operand.name + "=" + std::to_string(operand.bytes) + " ";
    }
    return listed + "workspace=" + std::to_string(dispatcher.workspace_size(problem));
  }
  if (verb == "compute") compute(dispatcher, problem, words);
  if (verb == "repack") words >> repacked;
  if (verb == "repack" || verb == "call") on_addresses(dispatcher, problem, words, repacked);
  if (verb == "run") dispatcher.run(&verb, &place, &load, std::get<cktune::Problem>(problem));
  const cktune::Selection selection = dispatcher.select_kernel(problem);
  return selection ? selection.kernel : "None: " + selection.reason;
}

}  // namespace

int main(int, char** words) {
  const Dispatcher dispatcher(words[1], std::stoi(words[2]), cktune::Launching::kOneByOne);
  for (std::string line; std::getline(std::cin, line);) {
    try {
      std::cout << answer(dispatcher, std::istringstream(line)) << std::endl;
    } catch (const cktune::Error& error) {
      std::cout << "Error: " << error.what() << std::endl;
    }
  }
}
