// Calls an export named `tuned`, which takes COUNT buffers, on the contents of as many files. The last is the output.
// It runs from a new thread on one stream and as a graph on another, at once, and the two results must be equal.
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>
#include <utility>
#include <vector>

#include "tuned.h"

#define MUST(call) do { if (int status = (call)) printf("%s gave %d\n", #call, status), exit(1); } while (0)

struct Pointer {
  void *address;
  template <class Element> operator Element *() const { return (Element *)address; }
};

template <size_t... at> int launch(tuned_state *state, Pointer *buffers, cudaStream_t stream, std::index_sequence<at...>) {
  return tuned_launch(state, buffers[at]..., stream);
}

int main(int, char **paths) {
  Pointer buffers[2][COUNT];
  std::vector<char> contents, other;
  for (int at = 0; at < COUNT; ++at) {
    contents.resize(std::filesystem::file_size(paths[at + 1]));
    std::ifstream(paths[at + 1], std::ios::binary).read(contents.data(), contents.size());
    for (auto &side : buffers) {
      MUST(cudaMalloc(&side[at].address, contents.size()));
      MUST(cudaMemcpy(side[at].address, contents.data(), contents.size(), cudaMemcpyDefault));
    }
  }
  MUST(cudaDeviceSynchronize());
  tuned_state states[2] = {};
  cudaStream_t streams[2];
  for (auto &stream : streams) MUST(cudaStreamCreate(&stream));
  auto call = [&](int side) { MUST(launch(states + side, buffers[side], streams[side], std::make_index_sequence<COUNT>())); };

  cudaGraph_t graph;
  cudaGraphExec_t executable;
  MUST(cudaStreamBeginCapture(streams[1], cudaStreamCaptureModeGlobal));
  call(1);
  call(1);
  MUST(cudaStreamEndCapture(streams[1], &graph));
  MUST(cudaGraphInstantiate(&executable, graph));
  std::thread direct([&] { for (int turn = 0; turn < 40; ++turn) call(0); });
  for (int turn = 0; turn < 20; ++turn) MUST(cudaGraphLaunch(executable, streams[1]));
  direct.join();
  MUST(cudaDeviceSynchronize());

  other.resize(contents.size());
  MUST(cudaMemcpy(contents.data(), buffers[0][COUNT - 1].address, contents.size(), cudaMemcpyDefault));
  MUST(cudaMemcpy(other.data(), buffers[1][COUNT - 1].address, contents.size(), cudaMemcpyDefault));
  MUST(contents != other);
  std::ofstream(paths[COUNT], std::ios::binary).write(contents.data(), contents.size());
  for (auto &state : states) tuned_release(&state);
}
