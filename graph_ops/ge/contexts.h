// Connects a definition and its tiling to GE's contexts, which aclnn uses too.
#pragma once

#include <cstdio>

#include "inference.h"
#include "register/op_def_registry.h"
#include "tiling.h"
#include "tiling/platform/platform_ascendc.h"

namespace moefuse {

// The kernels choose their dtypes at run time, so one binary serves every combination.
inline void Declare(ops::OpParamDef& tensor, ops::Option need, const std::vector<int32_t>& numbers)
{
    std::vector<ge::DataType> types;
    for (int32_t number : numbers) {
        types.push_back(static_cast<ge::DataType>(number));
    }
    std::vector<ge::Format> formats(types.size(), ge::FORMAT_ND);
    tensor.ParamType(need).DataType(types).Format(formats).UnknownShapeFormat(formats);
    tensor.DataTypeForBinQuery(std::vector<ge::DataType>(types.size(), types[0]));
}

template <typename T>
T& Present(T* pointer)
{
    if (pointer == nullptr) {
        throw std::invalid_argument("moefuse: the node does not match the operator's definition");
    }
    return *pointer;
}

inline std::vector<int64_t> SizesOf(const gert::Shape& shape)
{
    std::vector<int64_t> sizes;
    for (size_t axis = 0; axis < shape.GetDimNum(); ++axis) {
        sizes.push_back(shape.GetDim(axis));
    }
    return sizes;
}

inline std::vector<int64_t> SizesOf(const gert::StorageShape& shape) { return SizesOf(shape.GetOriginShape()); }

template <typename Context>
void ReadInput(Argument& input, const Context* context, size_t at, bool optional)
{
    if (auto shape = optional ? context->GetOptionalInputShape(at) : context->GetRequiredInputShape(at)) {
        input.shape = SizesOf(*shape);
        input.type =
            Present(optional ? context->GetOptionalInputDesc(at) : context->GetRequiredInputDesc(at)).GetDataType();
    }
}

inline void ReadInput(Argument& input, const gert::InferDataTypeContext* context, size_t at, bool optional)
{
    ge::DataType type = optional ? context->GetOptionalInputDataType(at) : context->GetRequiredInputDataType(at);
    if (type != ge::DT_UNDEFINED) {
        input.shape = {UNKNOWN_RANK};
        input.type = type;
    }
}

template <typename Context>
Arguments Read(const Definition& definition, const Context* context)
{
    Arguments arguments;
    for (size_t at = 0; at < definition.inputs.size(); ++at) {
        ReadInput(arguments[definition.inputs[at].first], context, at, definition.inputs[at].second);
    }
    for (size_t at = 0; at < definition.attributes.size(); ++at) {
        const gert::RuntimeAttrs& attributes = Present(context->GetAttrs());
        Argument& attribute = arguments[definition.attributes[at].first];
        switch (definition.attributes[at].second) {
            case Kind::Int: attribute.number = Present(attributes.GetInt(at)); break;
            case Kind::Bool: attribute.number = Present(attributes.GetBool(at)); break;
            case Kind::Float: attribute.real = Present(attributes.GetFloat(at)); break;
            case Kind::String: attribute.text = &Present(attributes.GetStr(at)); break;
        }
    }
    return arguments;
}

template <typename Work>
ge::graphStatus Reporting(Work work)
{
    try {
        work();
        return ge::GRAPH_SUCCESS;
    } catch (const std::exception& error) {
        std::fprintf(stderr, "%s\n", error.what());
        return ge::GRAPH_FAILED;
    }
}

template <Definition (*define)()>
ge::graphStatus InferShapes(gert::InferShapeContext* context)
{
    return Reporting([&] {
        Definition definition = define();
        Arguments call = Infer(definition, Read(definition, context), true);
        for (size_t at = 0; at < definition.outputs.size(); ++at) {
            gert::Shape& shape = Present(context->GetOutputShape(at));
            shape.SetDimNum(0);
            for (int64_t size : call.at(definition.outputs[at]).shape) {
                shape.AppendDim(size);
            }
        }
    });
}

template <Definition (*define)()>
ge::graphStatus InferTypes(gert::InferDataTypeContext* context)
{
    return Reporting([&] {
        Definition definition = define();
        Arguments call = Infer(definition, Read(definition, context), false);
        for (size_t at = 0; at < definition.outputs.size(); ++at) {
            context->SetOutputDataType(at, static_cast<ge::DataType>(call.at(definition.outputs[at]).type));
        }
    });
}

// An aclnn caller allocates the outputs, and may hold the types that it lacks as uint8.
inline void CheckOutput(const Definition& definition, Argument wanted, const gert::TilingContext* context, size_t at)
{
    int32_t type = Present(context->GetOutputDesc(at)).GetDataType();
    bool packed = wanted.type == E2M1 || wanted.type == E1M2;
    if (type == UINT8 && (packed || wanted.type == E8M0)) {
        wanted.type = UINT8;
        wanted.shape.back() /= packed ? 2 : 1;
    }
    if (type != wanted.type || SizesOf(Present(context->GetOutputShape(at))) != wanted.shape) {
        Refuse(definition.name, ": ", definition.outputs[at], " has another shape or dtype than the inputs give it");
    }
}

inline Chip ChipOf(const platform_ascendc::PlatformAscendC& platform)
{
    using Memory = platform_ascendc::CoreMemType;
    auto bytes = [&](Memory memory) {
        uint64_t size = 0;
        platform.GetCoreMemSize(memory, size);
        return static_cast<int64_t>(size);
    };
    return {platform.GetCoreNumAic(), platform.GetCoreNumAiv(), bytes(Memory::UB),  bytes(Memory::L1),
            bytes(Memory::L0_A),      bytes(Memory::L0_B),      bytes(Memory::L0_C)};
}

template <Definition (*define)(), Plan (*tile)(const Arguments&, const Chip&)>
ge::graphStatus Tile(gert::TilingContext* context)
{
    return Reporting([&] {
        constexpr uint32_t ALL_CORES_AT_ONCE =
            1;  // cores that wait for each other would else deadlock beside another stream
        Definition definition = define();
        Arguments call = Infer(definition, Read(definition, context), false);
        for (size_t at = 0; at < definition.outputs.size(); ++at) {
            CheckOutput(definition, call.at(definition.outputs[at]), context, at);
        }
        platform_ascendc::PlatformAscendC platform(&Present(context->GetPlatformInfo()));
        Plan plan = tile(call, ChipOf(platform));
        Present(context->GetTilingData<TilingData>()) = plan.data;
        Present(context->GetWorkspaceSizes(1)) = platform.GetLibApiWorkSpaceSize() + plan.workspace;
        context->SetBlockDim(plan.blocks);
        context->SetScheduleMode(ALL_CORES_AT_ONCE);
    });
}

}  // namespace moefuse
