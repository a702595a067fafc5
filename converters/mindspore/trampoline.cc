// The entry points of MindSpore's "aot" Custom primitives on the CPU. Each passes its request on to Python.
// Exported models name this library and these functions, so they keep their names.

#include <omp.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

// The start of the virtual table of MindSpore's AotExtra, as far as the method that reads a string attribute.
struct NodeAttributes {
  virtual ~NodeAttributes() = default;
  virtual bool Has(std::string name) = 0;
  virtual bool Bool(std::string name) = 0;
  virtual int64_t Int(std::string name) = 0;
  virtual float Float(std::string name) = 0;
  virtual std::string String(std::string name) = 0;
};

namespace {

enum Request { kRun, kShapes, kTypes };
constexpr int kReplyWords = 256;
using Words = std::vector<int64_t>;

// Returns how many words it wrote to `reply`, or -1 after writing an error message there.
using Handler = int (*)(int request, const char* signature, int* ranks, int64_t** shapes, void** tensors, int threads,
                        int64_t* reply, int reply_bytes);
Handler handler = nullptr;

Words Ask(Request request, NodeAttributes* node, int* ranks = nullptr, int64_t** shapes = nullptr,
          void** tensors = nullptr) {
  if (handler == nullptr) throw std::runtime_error("import moefuse.mindspore before running this graph");
  int64_t reply[kReplyWords] = {};
  const int count = handler(request, node->String("moefuse_signature").c_str(), ranks, shapes, tensors,
                            omp_get_max_threads(), reply, sizeof reply);
  if (count < 0) throw std::runtime_error(reinterpret_cast<const char*>(reply));
  return Words(reply, reply + count);
}

}  // namespace

extern "C" {

void SetHandler(Handler function) { handler = function; }

// MindSpore expects other return types of a node with several outputs than of a node with one.
int MoefuseSeveral(int, void** tensors, int* ranks, int64_t** shapes, const char**, void*, NodeAttributes* node) {
  Ask(kRun, node, ranks, shapes, tensors);
  return 0;
}

std::vector<Words> MoefuseSeveralInferShape(int* ranks, int64_t** shapes, NodeAttributes* node) {
  const Words reply = Ask(kShapes, node, ranks, shapes);  // each output's rank, then its sizes
  std::vector<Words> outputs;
  for (auto rank = reply.begin(); rank != reply.end(); rank += 1 + *rank)
      outputs.emplace_back(rank + 1, rank + 1 + *rank);
  return outputs;
}

std::vector<int> MoefuseSeveralInferType(std::vector<int>, NodeAttributes* node) {
  const Words reply = Ask(kTypes, node);
  return std::vector<int>(reply.begin(), reply.end());
}

int MoefuseOne(int count, void** tensors, int* ranks, int64_t** shapes, const char** types, void* stream,
               NodeAttributes* node) {
  return MoefuseSeveral(count, tensors, ranks, shapes, types, stream, node);
}

Words MoefuseOneInferShape(int* ranks, int64_t** shapes, NodeAttributes* node) {
  return MoefuseSeveralInferShape(ranks, shapes, node).at(0);
}

int MoefuseOneInferType(std::vector<int> inputs, NodeAttributes* node) {
  return MoefuseSeveralInferType(inputs, node).at(0);
}

}  // extern "C"
