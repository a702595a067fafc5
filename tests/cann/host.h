// Does with the registered OpDefs what GE and aclnn do: describes them, infers, and tiles and launches on the
// simulator.
#pragma once

#include <algorithm>
#include <cstdio>
#include <memory>
#include <sstream>

#include "acl/acl_base.h"
#include "launch.h"
#include "register/op_def_registry.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

extern "C" int moefuse_run(sim::Launch*);
// The file that includes this one defines them.
extern fe::PlatFormInfos platform;
extern const std::map<std::string, const char*> KERNEL_NAMES;

struct Executor {
    std::string type;
    std::vector<const aclTensor*> tensors;
    sim::Launch launch{};
};

template <typename Items, typename Write>
std::string JsonList(const Items& items, Write write)
{
    std::string text;
    for (const auto& item : items) {
        text += (text.empty() ? "" : ",") + write(item);
    }
    return "[" + text + "]";
}

EXPORT const char* describe(const char* type)
{
    static std::string text;
    const ops::OpDef& op = ops::registry.at(type);
    auto start = [](const auto& each) {
        return "{\"name\":\"" + each.name + "\",\"optional\":" + (each.need == ops::OPTIONAL ? "true" : "false");
    };
    auto tensor = [&](const ops::OpParamDef& each) {
        return start(each) + ",\"dtypes\":" + JsonList(each.types, [](int type) { return std::to_string(type); }) + "}";
    };
    auto attribute = [&](const ops::OpAttrDef& each) {
        return start(each) + ",\"kind\":\"" + each.kind + "\",\"default\":" + each.json + "}";
    };
    text = "{\"soc\":\"" + op.soc + "\",\"inputs\":" + JsonList(op.inputs, tensor) +
           ",\"outputs\":" + JsonList(op.outputs, tensor) + ",\"attrs\":" + JsonList(op.attributes, attribute) + "}";
    return text.c_str();
}

template <typename T>
T Next(std::istream& words)
{
    T value;
    words >> value;
    return value;
}

// Takes an operator type, each input as a dtype (-1 if absent), a rank and sizes, and each attribute's value.
// Gives a JSON list of the outputs' dtypes and one of their shapes, each null if that inference fails.
EXPORT const char* infer(const char* request)
{
    static std::string text;
    std::istringstream words(request);
    const ops::OpDef& op = ops::registry.at(Next<std::string>(words));
    gert::Node node{{op.inputs.size(), std::nullopt}, std::vector<gert::Tensor>(op.outputs.size())};
    for (auto& input : node.inputs) {
        if (int type = Next<int>(words); type >= 0) {
            std::vector<int64_t> sizes(Next<int>(words));
            std::generate(sizes.begin(), sizes.end(), [&] { return Next<int64_t>(words); });
            input = {static_cast<ge::DataType>(type), {{sizes}}};
        }
    }
    for (const ops::OpAttrDef& each : op.attributes) {
        node.attributes.values.push_back(each.kind == "int"     ? Next<int64_t>(words)
                                         : each.kind == "float" ? std::stof(Next<std::string>(words))
                                         : each.kind == "bool"  ? Next<bool>(words)
                                                                : std::any(Next<std::string>(words)));
    }
    auto number = [](int64_t value) { return std::to_string(value); };
    auto type = [&](const gert::Tensor& out) { return number(out.type); };
    auto shape = [&](const gert::Tensor& out) { return JsonList(out.shape.origin.sizes, number); };
    gert::InferDataTypeContext types{node};
    gert::InferShapeContext shapes{node};
    text = "[" + (op.inferDataType(&types) == ge::GRAPH_SUCCESS ? JsonList(types.outputs, type) : "null");
    text += "," + (op.inferShape(&shapes) == ge::GRAPH_SUCCESS ? JsonList(shapes.outputs, shape) : "null") + "]";
    return text.c_str();
}

inline int Fail(const char* why) { return std::fprintf(stderr, "stand-in aclnn: %s\n", why), 161002; }

inline bool Declared(const ops::OpDef& op, const std::vector<const aclTensor*>& tensors)
{
    for (size_t combination = 0; combination < op.inputs[0].types.size(); ++combination) {
        bool fits = true;
        for (size_t at = 0; at < tensors.size(); ++at) {
            const ops::OpParamDef& each = at < op.inputs.size() ? op.inputs[at] : op.outputs[at - op.inputs.size()];
            fits &= tensors[at] ? int{tensors[at]->type} == each.types.at(combination) : each.need == ops::OPTIONAL;
        }
        if (fits) {
            return true;
        }
    }
    return false;
}

// Takes the inputs and then the outputs. ACL and GE number these dtypes alike.
EXPORT int tile(const char* type, std::vector<const aclTensor*> tensors, std::vector<std::any> attributes,
                uint64_t* workspaceSize, Executor** result)
{
    const ops::OpDef& op = ops::registry.at(type);
    if (!Declared(op, tensors)) {
        return Fail("the OpDef does not declare these dtypes");
    }
    auto executor = std::make_unique<Executor>(Executor{type, tensors});
    gert::TilingContext context{{{}, {}, {attributes}}, &platform, executor->launch.tilingData};
    for (const aclTensor* each : tensors) {
        if (each && !each->contiguous) {
            return Fail("a tensor is not contiguous");
        }
        std::optional<gert::Tensor> tensor;
        if (each) {
            tensor = {static_cast<ge::DataType>(each->type), {{each->sizes}}};
        }
        context.inputs.size() < op.inputs.size() ? context.inputs.push_back(tensor)
                                                 : context.outputs.push_back(*tensor);
    }
    if (op.tile(&context) != ge::GRAPH_SUCCESS || context.scheduleMode != 1) {
        return Fail("tiling failed");
    }
    executor->launch.blocks = context.blocks;
    *workspaceSize = executor->launch.workspaceSize = context.workspace;
    *result = executor.release();
    return 0;
}

inline int64_t Bits(int type)
{
    using namespace moefuse;
    static const std::map<int, int> WIDTHS = {{INT64, 64},    {INT32, 32}, {FLOAT32, 32}, {FLOAT16, 16},
                                              {BFLOAT16, 16}, {E2M1, 4},   {E1M2, 4}};
    return WIDTHS.count(type) ? WIDTHS.at(type) : 8;
}

inline int64_t launches = 0;
inline void* lastStream = nullptr;
EXPORT int64_t launch_count() { return launches; }
EXPORT void* last_stream() { return lastStream; }

// Addresses are read only now, as MindSpore sets them after tiling.
EXPORT int run(const char* type, uint8_t* workspace, uint64_t size, Executor* executor, void* stream)
{
    const ops::OpDef& op = ops::registry.at(type);
    sim::Launch launch = executor->launch;
    int64_t reserved = platform_ascendc::PlatformAscendC(&platform).GetLibApiWorkSpaceSize();
    if (executor->type != type || static_cast<int64_t>(size) < launch.workspaceSize) {
        return Fail("the executor or the workspace is not the one that tiling asked for");
    }
    std::vector<sim::Parameter> parameters;
    for (const aclTensor* each : executor->tensors) {
        size_t at = parameters.size(), inputs = op.inputs.size();
        sim::Parameter& parameter = parameters.emplace_back(sim::Parameter{
            at < inputs ? sim::Parameter::INPUT : sim::Parameter::OUTPUT,
            (at < inputs ? op.inputs[at] : op.outputs[at - inputs]).name.c_str(), each ? each->type : moefuse::ABSENT});
        if (each) {
            parameter.bytes = moefuse::Argument{0, each->sizes}.Count() * Bits(each->type) / 8;
            parameter.data = static_cast<uint8_t*>(each->data) + each->offset * Bits(each->type) / 8;
        }
    }
    launch.name = KERNEL_NAMES.at(type);
    launch.parameters = parameters.data();
    launch.parameterCount = parameters.size();
    launch.workspace = workspace + reserved;
    launch.workspaceSize -= reserved;
    ++launches;
    lastStream = stream;
    return moefuse_run(&launch) == sim::DONE ? 0 : Fail(launch.message);
}
